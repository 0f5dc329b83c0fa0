//! Times, sizes and counts, as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Stores a type as its text, and reads a bare number as text too.
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match serde_json::Value::deserialize(deserializer)? {
                    serde_json::Value::String(text) => text.parse(),
                    other => other.to_string().parse(),
                }
                .map_err(serde::de::Error::custom)
            }
        }
    )+};
}
pub(crate) use serde_as_text;

serde_as_text!(Span, Size, Gpus, Replicas, Port, Pair);

/// A length of time, in whole seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

const TIME_UNITS: [(&str, u64); 4] = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
/// Keeps every sum of times far from overflow.
const LONGEST: u64 = 3650 * 86_400;

impl Span {
    pub(crate) const LONGEST: Self = Self(Duration::from_secs(LONGEST));

    /// Reads Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
    pub(crate) fn from_slurm(text: &str) -> Option<Self> {
        let (days, clock) = text
            .split_once('-')
            .map_or((None, text), |(days, clock)| (Some(days), clock));
        let parts: Vec<u64> = clock
            .split(':')
            .map(|part| part.parse::<u32>().ok().map(u64::from))
            .collect::<Option<_>>()?;
        let scale: &[u64] = match (days, parts.len()) {
            (_, 4..) => return None,
            (None, 1 | 2) => &[60, 1],
            _ => &[3600, 60, 1],
        };
        let days = u64::from(days.map_or(Ok(0), str::parse::<u32>).ok()?);
        Self::from_seconds(
            days * 86_400
                + parts
                    .iter()
                    .zip(scale)
                    .map(|(part, scale)| part * scale)
                    .sum::<u64>(),
        )
    }

    fn from_units(mut text: &str) -> Option<Self> {
        let mut seconds = 0.0;
        while !text.is_empty() {
            let (number, rest) = split_number(text)?;
            let (unit, rest) = rest.split_at(
                rest.find(|c: char| !c.is_ascii_alphabetic())
                    .unwrap_or(rest.len()),
            );
            let unit = match unit {
                "sec" | "secs" | "second" | "seconds" => "s",
                "min" | "mins" | "minute" | "minutes" => "m",
                "hr" | "hrs" | "hour" | "hours" => "h",
                "day" | "days" => "d",
                unit => unit,
            };
            seconds += number * TIME_UNITS.iter().find(|(name, _)| *name == unit)?.1 as f64;
            text = rest.trim_start();
        }
        Self::from_seconds(seconds.round() as u64)
    }

    fn from_seconds(seconds: u64) -> Option<Self> {
        (seconds <= LONGEST).then(|| Self(Duration::from_secs(seconds)))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        if let Some((a, b)) = text
            .split_once(':')
            .filter(|(_, b)| !b.contains(':') && !text.contains('-'))
        {
            return Err(format!("{text} is ambiguous: write {a}h{b}m or {a}m{b}s"));
        }
        let span = Self::from_slurm(&text)
            .or_else(|| Self::from_units(&text))
            .filter(|_| !text.is_empty());
        span.ok_or_else(|| format!("{text:?} is not a time such as 90s, 30m, 1h30m, 2d or 1:30:00"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut left = self.0.as_secs();
        if left == 0 {
            return f.write_str("0s");
        }
        for (name, seconds) in TIME_UNITS {
            if left >= seconds {
                write!(f, "{}{name}", left / seconds)?;
                left %= seconds;
            }
        }
        Ok(())
    }
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    Some((number.parse().ok()?, rest.trim_start()))
}

/// A number of bytes. As in Slurm, `G`, `GB` and `Gi` are all powers of 1024, and a bare number is MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
const SIZE_UNITS: [(&str, u64); 4] = [("T", 1 << 40), ("G", GIB), ("M", MIB), ("K", 1 << 10)];

impl Size {
    pub(crate) fn mebibytes(self) -> u64 {
        self.0.div_ceil(MIB)
    }

    /// Rounded for reading.
    pub fn rounded(self) -> String {
        match SIZE_UNITS.iter().find(|(_, bytes)| self.0 >= *bytes) {
            Some((name, bytes)) => format!("{:.1} {name}iB", self.0 as f64 / *bytes as f64),
            None => format!("{} B", self.0),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (number, unit) = split_number(text.trim())?;
            let scale = match unit.to_ascii_uppercase().as_str() {
                "" => MIB,
                "B" => 1,
                unit => {
                    SIZE_UNITS
                        .iter()
                        .find(|(name, _)| *name == unit.trim_end_matches(['I', 'B']))?
                        .1
                }
            };
            Some(Self((number * scale as f64) as u64)).filter(|size| size.0 < 1 << 52)
        };
        read().ok_or_else(|| format!("{text:?} is not a size such as 512M, 16G or 16Gi"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, bytes) = SIZE_UNITS
            .into_iter()
            .find(|(_, bytes)| self.0.is_multiple_of(*bytes))
            .unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / bytes)
    }
}

/// A number of tokens. As in the names of models, `k` is 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Tokens(pub u32);

impl FromStr for Tokens {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().trim_end_matches(char::is_alphabetic);
        let scale = match text.trim()[digits.len()..].to_ascii_lowercase().as_str() {
            "" => Some(1),
            "k" => Some(1 << 10),
            "m" => Some(1 << 20),
            _ => None,
        };
        let count = scale.and_then(|scale| digits.parse::<u32>().ok()?.checked_mul(scale));
        count
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a number of tokens, such as 8192 or 8k"))
    }
}

/// `[TYPE:]N`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Gpus {
    pub kind: Option<String>,
    pub count: u32,
}

impl FromStr for Gpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, count) = text
            .rsplit_once(':')
            .map_or((None, text), |(kind, count)| (Some(kind), count));
        let plain = |kind: &str| {
            !kind.is_empty()
                && kind
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        match count.parse() {
            Ok(count @ 0..=1024) if kind.is_none_or(plain) => Ok(Self {
                kind: kind.map(Into::into),
                count,
            }),
            _ => Err(format!(
                "{text:?} is not a number of GPUs such as 2 or a100:2"
            )),
        }
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Some(kind) => write!(f, "{kind}:{}", self.count),
            None => self.count.fmt(f),
        }
    }
}

/// `N` or `MIN..MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replicas {
    /// How many always run.
    pub least: u32,
    /// How many may run while requests queue.
    pub most: u32,
}

impl From<u32> for Replicas {
    fn from(count: u32) -> Self {
        Self {
            least: count,
            most: count,
        }
    }
}

impl From<std::ops::RangeInclusive<u32>> for Replicas {
    fn from(range: std::ops::RangeInclusive<u32>) -> Self {
        Self {
            least: *range.start(),
            most: *range.end(),
        }
    }
}

impl FromStr for Replicas {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (least, most) = text.split_once("..").unwrap_or((text, text));
        match (least.parse(), most.parse()) {
            (Ok(0), Ok(1..)) => {
                Err("the least is 1; --idle gives back the last replica's GPUs".into())
            }
            (Ok(least @ 1..), Ok(most @ ..=1024)) if least <= most => Ok(Self { least, most }),
            _ => Err(format!(
                "{text:?} is not a number of replicas such as 4 or 1..8"
            )),
        }
    }
}

impl fmt::Display for Replicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.least == self.most {
            self.least.fmt(f)
        } else {
            write!(f, "{}..{}", self.least, self.most)
        }
    }
}

/// A port to listen on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// Any that is free.
    Auto,
    /// This one.
    Fixed(u16),
}

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" | "0" => Ok(Self::Auto),
            _ => text
                .parse()
                .map(Self::Fixed)
                .map_err(|_| format!("{text:?} is neither a port up to 65535 nor `auto`")),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Fixed(port) => port.fmt(f),
        }
    }
}

/// `KEY=VALUE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    pub key: String,
    pub value: String,
}

impl FromStr for Pair {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            Some((key, value)) if !key.is_empty() && !text.contains('\0') => Ok(Self {
                key: key.into(),
                value: value.into(),
            }),
            _ => Err(format!("{text:?} is not KEY=VALUE")),
        }
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn times_are_read_in_our_forms_and_in_slurms() {
        let cases = [
            ("90s", 90),
            ("90", 5400),
            ("1h30m", 5400),
            ("1.5h", 5400),
            ("1:30:00", 5400),
            ("2d", 172_800),
        ];
        for (text, seconds) in cases.into_iter().chain([
            ("2-12", 216_000),
            ("1-0:30", 88_200),
            ("1 hour 5 min", 3900),
        ]) {
            assert_eq!(
                text.parse(),
                Ok(Span(Duration::from_secs(seconds))),
                "{text}"
            );
        }
        assert_eq!(
            "1:30".parse::<Span>(),
            Err("1:30 is ambiguous: write 1h30m or 1m30s".into())
        );
        assert_eq!(
            Span::from_slurm("4:00"),
            Some(Span(Duration::from_secs(240)))
        );
        for text in [
            "",
            "h",
            "-5",
            "1x",
            "1h30",
            "UNLIMITED",
            "N/A",
            "1:2:3:4",
            "99999999999d",
        ] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn every_spelling_of_a_size_means_what_slurm_means() {
        for text in ["16G", "16GB", "16Gi", "16 GiB", "16g", "16384"] {
            assert_eq!(text.parse(), Ok(Size(16 * GIB)), "{text}");
        }
        assert!("16X".parse::<Size>().is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn what_is_shown_reads_back(seconds in 0..LONGEST, bytes in 0..1u64 << 50) {
            let span = Span(Duration::from_secs(seconds));
            prop_assert_eq!(span.to_string().parse(), Ok(span));
            prop_assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }

        #[test]
        fn any_accepted_time_is_within_bounds(text in "[0-9dhms:. é-]{0,24}") {
            prop_assert!(text.parse::<Span>().ok().is_none_or(|span| span.0.as_secs() <= LONGEST));
        }
    }

    #[test]
    fn units_withstand_damage() {
        crate::testing::withstands_damage(
            &[
                "1h30m",
                "2-12:00:30",
                "1.5 days",
                "16.5GiB",
                "a100:2",
                "1..8",
                "auto",
                "K=V",
            ],
            |text| {
                let shown = [
                    show::<Span>,
                    show::<Size>,
                    show::<Gpus>,
                    show::<Replicas>,
                    show::<Port>,
                    show::<Pair>,
                ];
                shown.map(|show| show(text))
            },
        );
    }

    fn show<T: FromStr + ToString>(text: &str) -> Option<String> {
        text.parse::<T>().ok().map(|value| value.to_string())
    }
}
