//! NumPy's format, for one matrix of 32-bit floats. A row without a vector is NaN, so that the others keep their places.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;

use super::{Cell, TableWriter, UNWRITABLE};
use crate::error::{Context, Error, Result};

/// A multiple of 64, with room for any shape. The header is written last, when the shape is known.
const HEADER_LENGTH: usize = 128;

struct MatrixWriter {
    file: BufWriter<File>,
    rows: u64,
    /// Unknown until the first vector.
    width: Option<usize>,
}

pub(super) fn writer(file: File) -> Box<dyn TableWriter> {
    Box::new(MatrixWriter {
        file: BufWriter::new(file),
        rows: 0,
        width: None,
    })
}

impl MatrixWriter {
    fn put(&mut self, numbers: &[f32]) -> Result<()> {
        let bytes: Vec<_> = numbers
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect();
        self.file.write_all(&bytes).context(UNWRITABLE)
    }

    fn begin(&mut self, width: usize) -> Result<()> {
        self.width = Some(width);
        self.file
            .write_all(&[0; HEADER_LENGTH])
            .context(UNWRITABLE)?;
        (0..self.rows).try_for_each(|_| self.put(&vec![f32::NAN; width]))
    }
}

impl TableWriter for MatrixWriter {
    fn write(&mut self, row: &[Cell]) -> Result<()> {
        match (row.first(), self.width) {
            (Some(Cell::Vector(vector)), None) => {
                self.begin(vector.len())?;
                self.put(vector)?;
            }
            (Some(Cell::Vector(vector)), Some(width)) if vector.len() == width => {
                self.put(vector)?
            }
            (Some(Cell::Vector(_)), _) => {
                return Err(
                    Error::new("the vectors differ in length").with_hint("write them to Parquet")
                );
            }
            (_, width) => self.put(&vec![f32::NAN; width.unwrap_or(0)])?,
        }
        self.rows += 1;
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.file.flush().context(UNWRITABLE)?;
        let shape = (self.rows, self.width.unwrap_or(0));
        let description = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape:?}}}");
        let mut header = b"\x93NUMPY\x01\x00".to_vec();
        header.extend((HEADER_LENGTH as u16 - 10).to_le_bytes());
        header.extend(description.bytes());
        header.resize(HEADER_LENGTH - 1, b' ');
        header.push(b'\n');
        self.file
            .get_ref()
            .write_all_at(&header, 0)
            .context(UNWRITABLE)
    }
}
