//! The text of a recording, with the times of its segments.

use serde::{Deserialize, Serialize};

/// The body of a transcription's result, as in OpenAI's `verbose_json`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Transcript {
    pub text: String,
    /// In seconds.
    #[serde(skip_deserializing)]
    duration: f64,
    #[serde(default)]
    pub segments: Option<Vec<Segment>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Segment {
    start: f64,
    end: f64,
    text: String,
}

impl Transcript {
    /// Adds that of the next clip, which has this start and this length in seconds.
    pub fn append(&mut self, clip: Self, (start, seconds): (f64, f64)) {
        let text = clip.text.trim();
        let whole = (!text.is_empty()).then(|| Segment {
            start: 0.0,
            end: seconds,
            text: text.into(),
        });
        let segments = clip
            .segments
            .filter(|segments| !segments.is_empty())
            .unwrap_or(Vec::from_iter(whole));
        let on_clock = |within: f64| ((start + within.clamp(0.0, seconds)) * 100.0).round() / 100.0;
        let moved = |segment: Segment| Segment {
            start: on_clock(segment.start),
            end: on_clock(segment.end),
            text: segment.text.trim().into(),
        };
        self.segments
            .get_or_insert_default()
            .extend(segments.into_iter().map(moved));
        if !self.text.is_empty() && !text.is_empty() {
            self.text.push(' ');
        }
        self.text += text;
        self.duration = on_clock(seconds);
    }
}
