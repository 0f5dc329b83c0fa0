//! Recordings, as clips that end where it is quietest. Only one clip is in memory at a time.

use std::fs::File;
use std::io::Cursor;

use symphonia::core::codecs::audio::AudioDecoderOptions;
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{Track, TrackType};
use symphonia::core::io::MediaSourceStream;

use crate::error::{Context, Error, Result};
use crate::media::Clip;

const DAMAGED: &str = "it is damaged, or no recording that llmjob can read";
const MAX_RATE: u32 = 768_000;
/// A clip ends in the quietest of these stretches within its last fifth.
const STRETCHES_A_SECOND: usize = 10;

/// A codec's padding accounts for less than this.
const MAX_MISSING_SECONDS: f64 = 1.0;

/// `None` if it does not say. Without its encoder's header, an MP3's length is only a guess from its size.
fn stated_seconds(track: &Track) -> Option<f64> {
    let is_guess =
        track.codec_params.as_ref()?.audio()?.codec == CODEC_ID_MP3 && track.delay.is_none();
    let length = track.time_base?.calc_duration(track.duration?)?;
    (!is_guess).then(|| length.as_secs_f64())
}

/// Gives `take` each clip in turn, until that returns `false`.
pub(crate) fn clips(
    source: File,
    max_seconds: usize,
    mut take: impl FnMut(Clip) -> bool,
) -> Result<()> {
    let stream = MediaSourceStream::new(Box::new(source), Default::default());
    let mut format = symphonia::default::get_probe()
        .probe(&Hint::new(), stream, Default::default(), Default::default())
        .context(DAMAGED)?;
    let track = format
        .default_track(TrackType::Audio)
        .context("it has no sound")?;
    let parameters = track
        .codec_params
        .as_ref()
        .and_then(|codec| codec.audio())
        .context(DAMAGED)?;
    // It would otherwise drop all that lies beyond the stated length, as in MP3s that were joined.
    let options = AudioDecoderOptions::default().gapless(false);
    let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &options);
    let mut decoder = decoder
        .ok()
        .context("llmjob cannot read its codec, which may be Opus or ADPCM: save it as FLAC")?;
    let (track, time_base, mut stated) = (
        track.id,
        track.time_base,
        stated_seconds(track).unwrap_or(0.0),
    );
    let mut first_time = None;

    let mut cutter = ClipCutter::default();
    let mut interleaved = Vec::<i16>::new();
    while let Some(packet) = format.next_packet().context(DAMAGED)? {
        if packet.track_id != track {
            continue;
        }
        if let Some(time) = time_base.and_then(|base| base.calc_time(packet.pts)) {
            let time = time.as_secs_f64();
            stated = stated.max(time - *first_time.get_or_insert(time));
        }
        let decoded = decoder.decode(&packet).context(DAMAGED)?;
        cutter.set_rate(decoded.spec().rate())?;
        interleaved.resize(decoded.samples_interleaved(), 0);
        decoded.copy_to_slice_interleaved(&mut interleaved);
        let mean = |frame: &[i16]| {
            (frame.iter().map(|sample| i64::from(*sample)).sum::<i64>() / frame.len() as i64) as i16
        };
        cutter.samples.extend(
            interleaved
                .chunks(decoded.spec().channels().count().max(1))
                .map(mean),
        );
        while cutter.samples.len() > max_seconds * cutter.rate {
            if !take(cutter.cut(cutter.quiet_end(max_seconds))?) {
                return Ok(());
            }
        }
    }
    if cutter.samples.is_empty() {
        return Err(Error::new("it has no sound"));
    }
    let last = cutter.cut(cutter.samples.len())?;
    // The readers skip what they cannot make sense of.
    let found = last.start_seconds + last.seconds;
    if stated - found > MAX_MISSING_SECONDS {
        return Err(Error::new(format!(
            "it is damaged: only {found:.0} of its {stated:.0} seconds can be read"
        )));
    }
    take(last);
    Ok(())
}

#[derive(Default)]
struct ClipCutter {
    /// In samples a second.
    rate: usize,
    samples: Vec<i16>,
    /// How many have gone into earlier clips.
    taken: usize,
}

impl ClipCutter {
    fn set_rate(&mut self, rate: u32) -> Result<()> {
        if !(1000..=MAX_RATE).contains(&rate) || ![0, rate as usize].contains(&self.rate) {
            return Err(Error::new(format!(
                "its sampling rate of {rate} is out of range, or changes within it"
            )));
        }
        self.rate = rate as usize;
        Ok(())
    }

    fn quiet_end(&self, max_seconds: usize) -> usize {
        let (stretch, longest) = (self.rate / STRETCHES_A_SECOND, max_seconds * self.rate);
        let loudness = |start: &usize| {
            self.samples[*start..start + stretch]
                .iter()
                .map(|sample| u64::from(sample.unsigned_abs()))
                .sum::<u64>()
        };
        let starts = (longest / 5 * 4..longest - stretch).step_by(stretch);
        starts
            .min_by_key(loudness)
            .map_or(longest, |start| start + stretch / 2)
    }

    fn cut(&mut self, length: usize) -> Result<Clip> {
        const UNWRITABLE: &str = "it cannot be written as WAV";
        let spec = hound::WavSpec {
            channels: 1,
            sample_rate: self.rate as u32,
            bits_per_sample: 16,
            sample_format: hound::SampleFormat::Int,
        };
        let mut wav = Vec::new();
        let mut writer = hound::WavWriter::new(Cursor::new(&mut wav), spec).context(UNWRITABLE)?;
        let mut samples = writer.get_i16_writer(length as u32);
        for sample in self.samples.drain(..length) {
            samples.write_sample(sample);
        }
        samples.flush().context(UNWRITABLE)?;
        writer.finalize().context(UNWRITABLE)?;
        let start_seconds = self.taken as f64 / self.rate as f64;
        self.taken += length;
        Ok(Clip {
            start_seconds,
            seconds: length as f64 / self.rate as f64,
            wav,
        })
    }
}
