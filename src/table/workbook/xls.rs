//! The number formats of an `.xls` sheet, which calamine does not give. The records are those of Microsoft's `[MS-XLS]`.

use std::collections::HashMap;
use std::io::{Cursor, Read};

use super::Position;

const END: u16 = 0x000A;
const SHEET: u16 = 0x0085;
const FORMAT: u16 = 0x041E;
const STYLE: u16 = 0x00E0;
const FORMULA: u16 = 0x0006;
const NUMBER: u16 = 0x0203;
const SHORT_NUMBER: u16 = 0x027E;
const SHORT_NUMBERS: u16 = 0x00BD;

#[derive(Default)]
pub(super) struct NumberFormats {
    /// The workbook's own, by their ids.
    codes: HashMap<u16, String>,
    /// The id of each number's format.
    ids: HashMap<Position, u16>,
}

impl NumberFormats {
    /// `sheet` counts from 0.
    pub fn of_sheet(file: &[u8], sheet: usize) -> Option<Self> {
        let mut container = cfb::CompoundFile::open(Cursor::new(file)).ok()?;
        // Excel 95 gave it another name, and spelt its own formats otherwise.
        let is_current = container.is_stream("Workbook");
        let mut stream = container
            .open_stream(if is_current { "Workbook" } else { "Book" })
            .ok()?;
        let mut book = Vec::new();
        stream.read_to_end(&mut book).ok()?;

        let mut formats = Self::default();
        let (mut sheet_offsets, mut ids_of_styles) = (Vec::new(), Vec::new());
        for (kind, data) in records(&book) {
            match kind {
                SHEET => sheet_offsets.push(u32::from_le_bytes(*data.first_chunk()?) as usize),
                STYLE => ids_of_styles.push(word(data, 1)?),
                FORMAT => {
                    let code = if is_current {
                        unicode(data.get(4..)?)?
                    } else {
                        latin1(data.get(3..)?)
                    };
                    formats.codes.insert(word(data, 0)?, code);
                }
                _ => {}
            }
        }

        for (kind, data) in records(book.get(*sheet_offsets.get(sheet)?..)?) {
            // After the row and the first column, each number has a word for its style and two for its value.
            let count = match kind {
                FORMULA | NUMBER | SHORT_NUMBER => 1,
                SHORT_NUMBERS => data.len().saturating_sub(6) / 6,
                _ => continue,
            };
            let (row, first_column) = (u32::from(word(data, 0)?), u32::from(word(data, 1)?));
            for (column, number) in (first_column..).zip(0..count) {
                let style = usize::from(word(data, 2 + 3 * number)?);
                formats
                    .ids
                    .extend(ids_of_styles.get(style).map(|id| ((row, column), *id)));
            }
        }
        Some(formats)
    }

    pub fn at(&self, position: Position) -> Option<&str> {
        let id = self.ids.get(&position)?;
        let own = self.codes.get(id).map(String::as_str);
        own.or_else(|| ssfmt::format_code_from_id(u32::from(*id)))
    }
}

/// Each one's kind and data, up to the end of the part that these bytes start with.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (kind, length) = (word(bytes, 0)?, word(bytes, 1)?);
        let (data, rest) = bytes[4..].split_at_checked(length.into())?;
        bytes = rest;
        (kind != END).then_some((kind, data))
    })
}

/// The 16 bits at this index.
fn word(data: &[u8], index: usize) -> Option<u16> {
    Some(u16::from_le_bytes(*data.get(2 * index..)?.first_chunk()?))
}

/// A flag, which says whether each character takes two bytes, and then the characters.
fn unicode(data: &[u8]) -> Option<String> {
    let (flags, characters) = data.split_first()?;
    if flags & 1 == 0 {
        return Some(latin1(characters));
    }
    Some(encoding_rs::UTF_16LE.decode(characters).0.into())
}

fn latin1(characters: &[u8]) -> String {
    encoding_rs::mem::decode_latin1(characters).into()
}
