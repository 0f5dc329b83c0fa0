//! What unit tests share.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Property tests are quick, and the same on every run.
pub(crate) fn seeded() -> Config {
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Text that means something to a shell, to an option parser or to the kubelet.
pub(crate) fn hostile() -> impl Strategy<Value = String> {
    r#"([ \n\t'"`$;&|\\#*~=(){}é-]|a|--x|\$\(echo run\)|`echo run`|\$HOME){1,8}"#
}

/// What a real shell prints for a script.
pub(crate) fn printed_by(shell: &str, script: &str) -> String {
    let output = std::process::Command::new(shell)
        .args(["-c", script])
        .env("HOME", "/home")
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// What tends to break a parser: the edges of number types, separators, and characters of several bytes.
const SPLINTERS: &str = "0 -1 99999 4294967295 18446744073709551615 1e999 NaN . .. : , ; - = / | |~ ( ) [ ] { } \" \\ \n \r\n \0 é 😀 İ";
/// A parser may hold this much at once for an input of a few hundred bytes.
const MAX_MEMORY: usize = 16 << 20;

/// Checks that `parse` neither panics nor takes much memory for any of many damaged copies of good `samples`.
pub(crate) fn withstands_damage<T>(samples: &[&str], parse: impl Fn(&str) -> T) {
    let splinter = select(Vec::from_iter(SPLINTERS.split(' ').chain(["", " "])));
    let edits = prop::collection::vec((any::<Index>(), 0..6usize, splinter), 0..5);
    let damage = |(sample, edits): (Index, Vec<(Index, usize, &str)>)| {
        let mut text: Vec<_> = sample.get(samples).chars().collect();
        for (at, removed, splinter) in edits {
            let at = at.index(text.len() + 1);
            text.splice(at..text.len().min(at + removed), splinter.chars());
        }
        String::from_iter(text)
    };
    let outcome = TestRunner::new(Config {
        cases: 2000,
        ..seeded()
    })
    .run(&(any::<Index>(), edits).prop_map(damage), |text| {
        let peak = peak_memory(|| parse(&text));
        prop_assert!(peak < MAX_MEMORY, "it took {peak} bytes");
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// The most bytes that `work` holds at once.
pub(crate) fn peak_memory<T>(work: impl FnOnce() -> T) -> usize {
    HELD.set((0, 0));
    std::hint::black_box(work());
    HELD.get().1
}

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (now, most) = HELD.get();
        HELD.set((now + layout.size(), most.max(now + layout.size())));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (now, most) = HELD.get();
        HELD.set((now.saturating_sub(layout.size()), most));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
#[should_panic(expected = "it took")]
fn a_parser_that_trusts_a_length_is_found_out() {
    withstands_damage(&["1"], |text| {
        text.parse::<u32>()
            .map(|length| Vec::<u8>::with_capacity(length.min(1 << 25) as usize))
    });
}
