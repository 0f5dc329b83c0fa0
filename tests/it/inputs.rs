//! Folders, pictures, PDFs, recordings, workbooks, shards and pipes. Other libraries write them and read the results, in
//! `tests/sdk/inputs.py`.

use crate::python::python;
use crate::support::*;

fn check(name: &str) {
    let world = World::local();
    world.serve("");
    let script = std::fs::read_to_string(repository("tests/sdk/inputs.py")).unwrap();
    python(&world, &format!("{script}\n{name}()")).ok();
}

#[test]
fn pictures_arrive_upright_and_small_and_a_bad_one_fails_alone() {
    check("pictures");
}

#[test]
fn a_folder_resumes_by_its_files_contents() {
    check("resuming");
}

#[test]
fn a_pdf_gives_a_row_for_each_page_and_a_scan_is_no_empty_prompt() {
    check("pdfs");
}

#[test]
fn a_page_that_cannot_be_drawn_whole_fails() {
    check("omissions");
}

#[test]
fn a_column_is_opened_only_when_attached_and_is_never_sent_as_text() {
    check("columns");
}

#[test]
fn a_long_recording_has_its_segments_on_one_clock() {
    check("recordings");
}

#[test]
fn a_workbook_is_read_as_shown_and_gets_no_formula() {
    check("workbooks");
}

#[test]
fn xls_and_ods_are_read_as_shown_too() {
    check("older_workbooks");
}

#[test]
fn what_pandas_keeps_outside_its_cells_reaches_the_prompt_and_the_output() {
    check("saved_by_pandas");
}

#[test]
fn shards_archives_and_pipes_give_the_same_table() {
    check("shards");
}

#[test]
fn python_takes_lists_series_arrow_tables_chats_and_pictures() {
    check("values");
}

#[test]
fn a_dry_run_shows_the_first_file_that_would_be_asked_about() {
    let world = World::local();
    let dry_run = || world.llmjob("batch in -o out.csv --prompt '{text}' --dry-run");
    world.write("home/in/a.txt", "a\0b");
    dry_run().fails(2, &["every row would fail", "not UTF-8 text"]);
    world.write("home/in/b.txt", "Whole");
    assert_has(&dry_run().ok(), &["Whole"]);
}
