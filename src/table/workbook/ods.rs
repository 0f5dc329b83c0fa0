//! What calamine does not give of an `.ods` sheet: its numbers as they are shown, and its merged cells.

use std::io::{BufReader, Cursor};
use std::ops::Range;

use calamine::Dimensions;
use quick_xml::events::{BytesStart, Event};

use super::Position;

/// The file has a value once for a run of equal rows or columns, which may be a million long. They are in order.
type Runs<T> = Vec<(Range<u32>, T)>;

fn in_runs<T>(runs: &Runs<T>, position: u32) -> Option<&T> {
    let (range, value) = runs.get(runs.partition_point(|(range, _)| range.end <= position))?;
    range.contains(&position).then_some(value)
}

#[derive(Default)]
pub(super) struct SheetLayout {
    /// By row, and then by column.
    shown_numbers: Runs<Runs<String>>,
    pub merged_cells: Vec<Dimensions>,
}

impl SheetLayout {
    /// `None` for a number that has no format.
    pub fn shown_number(&self, (row, column): Position) -> Option<&String> {
        in_runs(in_runs(&self.shown_numbers, row)?, column)
    }
}

/// `sheet` counts from 0.
pub(super) fn layout(file: &[u8], sheet: usize) -> Option<SheetLayout> {
    let mut archive = zip::ZipArchive::new(Cursor::new(file)).ok()?;
    let content = BufReader::new(archive.by_name("content.xml").ok()?);
    let mut xml = quick_xml::Reader::from_reader(content);
    xml.config_mut().expand_empty_elements = true;

    let mut layout = SheetLayout::default();
    let mut sheets_passed = 0;
    let (mut rows, mut columns) = (0..0, 0..0);
    // That of the cell that is being read, if it holds a number.
    let mut text: Option<String> = None;
    let (mut buffer, mut skipped) = (Vec::new(), Vec::new());
    loop {
        buffer.clear();
        match xml.read_event_into(&mut buffer).ok()? {
            Event::Start(element) => match element.name().0 {
                "table:table" if sheets_passed < sheet => {
                    xml.read_to_end_into(element.name(), &mut skipped).ok()?;
                    sheets_passed += 1;
                }
                "table:table-row" => {
                    let count = count_in(&element, "table:number-rows-repeated");
                    rows = rows.end..count.saturating_add(rows.end);
                    columns = 0..0;
                    layout.shown_numbers.push((rows.clone(), Vec::new()));
                }
                "table:table-cell" | "table:covered-table-cell" => {
                    let count = count_in(&element, "table:number-columns-repeated");
                    columns = columns.end..count.saturating_add(columns.end);
                    if let height @ 2.. = count_in(&element, "table:number-rows-spanned") {
                        let bottom = (height - 1).saturating_add(rows.start);
                        layout.merged_cells.push(Dimensions::new(
                            (rows.start, columns.start),
                            (bottom, columns.start),
                        ));
                    }
                    text = element
                        .try_get_attribute("office:value")
                        .ok()?
                        .map(|_| String::new());
                }
                "office:annotation" | "draw:frame" => {
                    xml.read_to_end_into(element.name(), &mut skipped).ok()?;
                }
                "text:s" => append(&mut text, " "),
                _ => {}
            },
            Event::Text(piece) => append(&mut text, &piece.xml10_content()),
            Event::GeneralRef(entity) => {
                let escaped = format!("&{};", entity.xml10_content());
                append(&mut text, &quick_xml::escape::unescape(&escaped).ok()?);
            }
            Event::End(element) => match element.name().0 {
                "table:table" => return Some(layout),
                "table:table-cell" | "table:covered-table-cell" => {
                    let text = text.take().unwrap_or_default();
                    if is_formatted(text.trim()) {
                        let (_, of_row) = layout.shown_numbers.last_mut()?;
                        of_row.push((columns.clone(), text.trim().into()));
                    }
                }
                _ => {}
            },
            Event::Eof => return None,
            _ => {}
        }
    }
}

fn append(text: &mut Option<String>, piece: &str) {
    if let Some(text) = text {
        text.push_str(piece);
    }
}

fn count_in(element: &BytesStart<'_>, attribute: &str) -> u32 {
    let attribute = element.try_get_attribute(attribute).ok().flatten();
    attribute
        .and_then(|count| count.value.parse().ok())
        .unwrap_or(1)
}

/// Without a format, pandas spells 8 as `8.0`, and LibreOffice rounds a long number to fit an exponent.
fn is_formatted(text: &str) -> bool {
    let is_plain =
        text.parse::<f64>().is_ok() && (text.ends_with(".0") || text.contains(['e', 'E']));
    !text.is_empty() && !is_plain
}
