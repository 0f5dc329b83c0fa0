//! Reading files into the page cache before a program asks for them.
//!
//! An engine reads its weights one page fault after another, and on a network file system each waits for the server.
//! Many readers at once get the bandwidth that is there.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::disk::Medium;
use super::lock;
const MIB: u64 = 1 << 20;
const READERS: u64 = 16;
/// Each reader takes the next piece, so that together they keep just ahead of one who reads from the start.
const MIN_PIECE: u64 = MIB;
const MAX_PIECE: u64 = 64 * MIB;

/// Reads that many bytes from the start of each file that is on the network, in the background and in this order.
pub(crate) fn start(mut files: Vec<(PathBuf, u64)>) {
    files.retain(|(path, _)| Medium::of(path) == Medium::Network);
    let pieces: Vec<_> = files.into_iter().flat_map(pieces_of).collect();
    let readers = READERS.min(pieces.len() as u64);
    let pieces = Arc::new(Mutex::new(pieces.into_iter()));
    for _ in 0..readers {
        let pieces = pieces.clone();
        let read_pieces = move || {
            for (path, offset, length) in std::iter::from_fn(|| lock(&pieces).next()) {
                // The program will meet the same error, and report it.
                read(&path, offset, length).ok();
            }
        };
        std::thread::Builder::new().spawn(read_pieces).ok();
    }
}

fn pieces_of((path, bytes): (PathBuf, u64)) -> impl Iterator<Item = (PathBuf, u64, u64)> {
    let length = (bytes / READERS / 4)
        .next_multiple_of(MIB)
        .clamp(MIN_PIECE, MAX_PIECE);
    (0..bytes)
        .step_by(length as usize)
        .map(move |offset| (path.clone(), offset, length.min(bytes - offset)))
}

fn read(path: &Path, offset: u64, length: u64) -> io::Result<u64> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    io::copy(
        &mut io::BufReader::with_capacity(MIB as usize, file.take(length)),
        &mut io::sink(),
    )
}
