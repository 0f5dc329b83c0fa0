//! Workbooks. A sheet is read as the CSV that a spreadsheet would save of it, so that its header is found in the same way.

mod ods;
mod xls;

use std::collections::HashMap;
use std::fs::File;
use std::io::Cursor;
use std::path::Path;

use bytes::Bytes;
use calamine::{Data, Dimensions, ExcelDateTime, Range, Reader, SheetVisible, Sheets, StyleRange};
use rust_xlsxwriter::Workbook;

use super::{Cell, Column, TableWriter, Type, UNWRITABLE};
use crate::error::{Context, Error, Hint, Result};

const DAMAGED: &str = "it is damaged, encrypted, or no workbook";
const DAMAGED_HINT: &str = "save it again without a password, or as CSV";
const LIMITS_HINT: &str = "a sheet holds 1,048,576 rows, and a cell 32,767 characters: name a .csv or .parquet output, and rename the results file to match";
/// The digits that a spreadsheet keeps of a number.
const DIGITS: usize = 15;
const DAY_ZERO: jiff::civil::DateTime = jiff::civil::datetime(1899, 12, 30, 0, 0, 0, 0);

/// A cell's row and column, from 0.
type Position = (u32, u32);

/// How a sheet shows its numbers. Each kind of workbook says that in its own way.
enum Appearance {
    Xlsx(StyleRange),
    Xls(xls::NumberFormats),
    Ods(ods::SheetLayout),
}

impl Appearance {
    fn of_sheet(workbook: &mut Sheets<Cursor<Bytes>>, file: &[u8], name: &str) -> Option<Self> {
        let sheet = workbook
            .sheet_names()
            .iter()
            .position(|known| known == name)?;
        match workbook {
            Sheets::Xls(_) => xls::NumberFormats::of_sheet(file, sheet).map(Self::Xls),
            Sheets::Ods(_) => ods::layout(file, sheet).map(Self::Ods),
            Sheets::Xlsx(_) | Sheets::Xlsb(_) => {
                workbook.worksheet_style(name).ok().map(Self::Xlsx)
            }
        }
    }

    fn show(&self, number: f64, position: Position) -> String {
        match self {
            Self::Xlsx(styles) => {
                let format = styles
                    .get(position)
                    .and_then(|style| style.number_format.as_ref());
                shown_number(number, format.map(|format| format.format_code.as_str()))
            }
            Self::Xls(formats) => shown_number(number, formats.at(position)),
            Self::Ods(layout) => match layout.shown_number(position) {
                Some(text) => text.clone(),
                None => shown_number(number, None),
            },
        }
    }
}

/// Returns the CSV, and a note if there are other sheets to choose from.
pub(super) fn sheet_as_csv(path: &Path, wanted: Option<&str>) -> Result<(Vec<u8>, Option<String>)> {
    let file = Bytes::from(crate::media::read(path)?);
    let mut workbook = calamine::open_workbook_auto_from_rs(Cursor::new(file.clone()))
        .ok()
        .context(DAMAGED)
        .hint(DAMAGED_HINT)?;
    let visible = workbook
        .sheets_metadata()
        .iter()
        .filter(|sheet| sheet.visible == SheetVisible::Visible);
    let visible = Vec::from_iter(visible.map(|sheet| sheet.name.clone()));
    let listed = format!(
        "its sheets are {}",
        super::header::listed(visible.iter().map(String::as_str))
    );
    let name = match wanted {
        None => visible.first().cloned(),
        Some(name) if workbook.sheet_names().iter().any(|known| known == name) => Some(name.into()),
        Some(number) => number
            .parse()
            .ok()
            .and_then(|number: usize| visible.get(number.checked_sub(1)?).cloned()),
    };
    let name = name
        .context(format!("it has no sheet {}", wanted.unwrap_or_default()))
        .hint(&listed)?;
    let values = workbook
        .worksheet_range(&name)
        .map_err(|error| Error::new(DAMAGED).because(error).with_hint(DAMAGED_HINT))?;
    if let Sheets::Xlsx(workbook) = &mut workbook {
        let formulas = workbook
            .worksheet_formula(&name)
            .context(DAMAGED)
            .hint(DAMAGED_HINT)?;
        check_is_calculated(&formulas, &values)?;
    }
    let appearance = Appearance::of_sheet(&mut workbook, &file, &name)
        .context("the formats of its numbers cannot be read")
        .hint("save it again, as .xlsx or CSV")?;

    let merged_cells = match (&mut workbook, &appearance) {
        (Sheets::Xlsx(workbook), _) => workbook.merge_cells_by_sheet_name(&name).context(DAMAGED),
        (Sheets::Xls(workbook), _) => workbook.merge_cells_by_sheet_name(&name).context(DAMAGED),
        (_, Appearance::Ods(layout)) => Ok(layout.merged_cells.clone()),
        _ => Ok(Vec::new()),
    };
    let csv = as_csv(&values, &appearance, &merged_cells.hint(DAMAGED_HINT)?)?;
    let note = (wanted.is_none() && visible.len() > 1).then(|| {
        format!(
            "reading the sheet {name} of {}; --sheet picks another, and {listed}",
            path.display()
        )
    });
    Ok((csv, note))
}

/// A cell that is merged across rows belongs to each of them. One that is merged across columns stays in the first.
fn as_csv(
    values: &Range<Data>,
    appearance: &Appearance,
    merged_cells: &[Dimensions],
) -> Result<Vec<u8>> {
    let bottoms = HashMap::<Position, u32>::from_iter(
        merged_cells.iter().map(|cells| (cells.start, cells.end.0)),
    );
    // For each column, the latest merged cell's position and its last row.
    let mut merged_above = HashMap::new();
    let (top, left) = values.start().unwrap_or_default();
    let mut csv = csv::Writer::from_writer(Vec::new());
    for (row, cells) in (top..).zip(values.rows()) {
        let mut texts = Vec::new();
        for (column, _) in (left..).zip(cells) {
            if let Some(bottom) = bottoms.get(&(row, column)) {
                merged_above.insert(column, ((row, column), *bottom));
            }
            let position = match merged_above.get(&column) {
                Some((first, bottom)) if row <= *bottom => *first,
                _ => (row, column),
            };
            texts.push(shown(
                values.get_value(position).unwrap_or(&Data::Empty),
                appearance,
                position,
            ));
        }
        csv.write_record(texts).context(DAMAGED)?;
    }
    csv.into_inner().ok().context(DAMAGED)
}

/// A program that writes a formula may leave its value to the next spreadsheet that opens the file.
fn check_is_calculated(formulas: &Range<String>, values: &Range<Data>) -> Result<()> {
    let (top, left) = formulas.start().unwrap_or_default();
    for (row, column, _) in formulas.used_cells() {
        let (row, column) = (top + row as u32, left + column as u32);
        if matches!(values.get_value((row, column)), None | Some(Data::Empty)) {
            let cell = rust_xlsxwriter::utility::row_col_to_cell(row, column as u16);
            return Err(
                Error::new(format!("the formula in {cell} was saved without its value"))
                    .with_hint("open it in a spreadsheet, and save it again"),
            );
        }
    }
    Ok(())
}

/// A date is written in ISO's way, since its format depends on the reader's country.
fn shown(value: &Data, appearance: &Appearance, position: Position) -> String {
    match value {
        Data::Float(number) => appearance.show(*number, position),
        Data::Int(number) => appearance.show(*number as f64, position),
        Data::Bool(true) => "TRUE".into(),
        Data::Bool(false) => "FALSE".into(),
        Data::DateTime(time) => shown_time(time),
        Data::DateTimeIso(time) => time.trim_end_matches("T00:00:00").replace('T', " "),
        Data::DurationIso(length) => length
            .parse()
            .map_or(length.clone(), |length: jiff::SignedDuration| {
                clock(length.as_secs())
            }),
        other => other.to_string(),
    }
}

fn shown_number(number: f64, format: Option<&str>) -> String {
    // Other programs store longer whole numbers, such as ids, and those are exact.
    let digits = if number.fract() == 0.0 {
        DIGITS + 2
    } else {
        DIGITS
    };
    let is_general = |format: &&str| format.eq_ignore_ascii_case("general") || *format == "@";
    let formatted = format
        .filter(|format| !is_general(format))
        .and_then(|format| ssfmt::format_default(number, format).ok());
    formatted.map_or_else(
        || {
            format!("{number:.*e}", digits - 1)
                .parse()
                .unwrap_or(number)
                .to_string()
        },
        |text| text.trim().into(),
    )
}

fn clock(seconds: i64) -> String {
    let sign = if seconds < 0 { "-" } else { "" };
    let seconds = seconds.unsigned_abs();
    format!(
        "{sign}{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

fn shown_time(time: &ExcelDateTime) -> String {
    let milliseconds = (time.as_f64() * 86_400_000.0).round() as i64;
    let fraction = match milliseconds.unsigned_abs() % 1000 {
        0 => String::new(),
        rest => format!(".{rest:03}"),
    };
    // Excel has no dates before 1900, but other programs count the days back.
    if !time.is_duration()
        && time.as_f64() <= -1.0
        && let Ok(moment) = DAY_ZERO.checked_add(jiff::SignedDuration::from_millis(milliseconds))
    {
        return moment
            .to_string()
            .trim_end_matches("T00:00:00")
            .replace('T', " ");
    }
    if time.is_duration() || time.as_f64() < 1.0 {
        return clock(milliseconds / 1000) + &fraction;
    }
    let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
    format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}{fraction}")
        .trim_end_matches(" 00:00:00")
        .into()
}

struct WorkbookWriter {
    file: File,
    workbook: Workbook,
    types: Vec<Type>,
    rows: u32,
}

pub(super) fn writer(file: File, columns: &[Column]) -> Result<Box<dyn TableWriter>> {
    let mut workbook = Workbook::new();
    workbook
        .add_worksheet_with_constant_memory()
        .context(UNWRITABLE)?;
    let mut writer = WorkbookWriter {
        file,
        workbook,
        types: columns.iter().map(|column| column.holds).collect(),
        rows: 0,
    };
    writer.write(&Vec::from_iter(
        columns.iter().map(|column| Cell::Text(column.name.clone())),
    ))?;
    Ok(Box::new(writer))
}

impl TableWriter for WorkbookWriter {
    /// A text is always a text cell, and so never a formula.
    fn write(&mut self, row: &[Cell]) -> Result<()> {
        let sheet = self.workbook.worksheet_from_index(0).context(UNWRITABLE)?;
        for (column, (cell, holds)) in (0..=u16::MAX).zip(row.iter().zip(&self.types)) {
            let is_number = matches!(cell, Cell::Json(_))
                && (*holds == Type::Number
                    || (*holds == Type::Integer && cell.text().len() <= DIGITS));
            match cell.text().parse::<f64>() {
                Ok(number) if is_number && number.is_finite() => {
                    sheet.write_number(self.rows, column, number)
                }
                _ => sheet.write_string(self.rows, column, cell.text()),
            }
            .context(UNWRITABLE)
            .hint(LIMITS_HINT)?;
        }
        self.rows += 1;
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.workbook.save_to_writer(&self.file).context(UNWRITABLE)
    }
}
