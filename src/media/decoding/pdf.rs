//! A PDF's pages: as pictures, and as the text of their text layer in the order in which it is drawn.

use std::sync::{Arc, OnceLock};

use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context as PageContext, Device, DrawMode, DrawProps, Image,
    ImageDrawProps, InterpreterCache, InterpreterSettings, InterpreterWarning, SoftMask,
    interpret_page,
};
use hayro::hayro_syntax::object::dict::keys;
use hayro::hayro_syntax::object::{self, Array, Dict};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{LoadPdfError, Pdf};
use hayro::kurbo::{Affine, BezPath, Point, Rect};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use image::{DynamicImage, RgbaImage};

use super::picture::{self, MAX_PAGES, USEFUL_PIXELS};
use crate::error::{Context, Error, Result};
use crate::media::Picture;

/// A page is measured in 72nds of an inch, and small print is legible at 150 dots to the inch.
const SCALE: f32 = 150.0 / 72.0;
/// Glyphs are measured in thousandths of the font's size.
const EM: f64 = 1000.0;
/// A gap of this many of those is a space.
const WORD_GAP: f64 = 150.0;

/// The flag of an annotation that no viewer shows.
const HIDDEN: u32 = 2;

/// A page is not drawn if more than one of this many letters has no shape.
const LETTERS_PER_MISSING: usize = 10;
const NO_FONT: &str =
    "its page has a font that is not in the file, or cannot be read: print it to a new PDF";

fn load(bytes: Arc<Vec<u8>>) -> Result<Pdf> {
    let pdf = Pdf::new(bytes).map_err(|error| match error {
        LoadPdfError::Decryption(_) => {
            Error::new("it is encrypted: save it again without its password")
        }
        _ => Error::new("it is damaged, or no PDF"),
    })?;
    match pdf.pages().len() {
        0 => Err(Error::new("it is damaged, or has no pages")),
        1..=MAX_PAGES => Ok(pdf),
        _ => Err(Error::new(format!("it has more than {MAX_PAGES} pages"))),
    }
}

/// One for each page. They are all empty unless it `wants_text`.
pub(crate) fn texts(bytes: Vec<u8>, wants_text: bool) -> Result<Vec<String>> {
    let pdf = load(bytes.into())?;
    if pdf.pages().iter().any(has_undrawn_value) {
        return Err(Error::new(
            "its form was filled in without saving how the values look: print it to a new PDF",
        ));
    }
    let cache = InterpreterCache::new();
    Ok(pdf
        .pages()
        .iter()
        .map(|page| {
            if wants_text {
                read(page, &cache).text.trim().into()
            } else {
                String::new()
            }
        })
        .collect())
}

/// A program that fills in a form may leave the drawing of each value to the viewer. The model would see an empty field.
fn has_undrawn_value(page: &Page<'_>) -> bool {
    let has_value = |field: &Dict<'_>| {
        let value = field.get::<object::String<'_>>(keys::V);
        value.is_some_and(|text| !matches!(text.as_bytes(), b"" | b"\xFE\xFF"))
    };
    let is_undrawn = |widget: Dict<'_>| {
        let is_hidden = widget
            .get::<u32>(keys::F)
            .is_some_and(|flags| flags & HIDDEN != 0);
        let parent = widget.get::<Dict<'_>>(keys::PARENT);
        (has_value(&widget) || parent.as_ref().is_some_and(has_value))
            && !is_hidden
            && widget.get::<Dict<'_>>(keys::AP).is_none()
    };
    let annotations = page.raw().get::<Array<'_>>(keys::ANNOTS);
    annotations.is_some_and(|all| all.iter::<Dict<'_>>().any(is_undrawn))
}

fn read<'a>(page: &'a Page<'a>, cache: &InterpreterCache<'a>) -> TextReader {
    let (width, height) = page.render_dimensions();
    let bounds = Rect::new(0.0, 0.0, width.into(), height.into());
    let mut context = PageContext::new(
        Affine::IDENTITY,
        bounds,
        cache,
        page.xref(),
        InterpreterSettings::default(),
    );
    let mut reader = TextReader::default();
    interpret_page(page, &mut context, &mut reader);
    reader
}

/// `page` counts from 1.
pub(crate) fn render(bytes: Arc<Vec<u8>>, page: usize) -> Result<Picture> {
    let pdf = load(bytes)?;
    let page = pdf.pages().get(page - 1).context("it has lost that page")?;
    let TextReader {
        letters,
        shapeless_letters,
        ..
    } = read(page, &InterpreterCache::new());
    if shapeless_letters * LETTERS_PER_MISSING > letters {
        return Err(Error::new(NO_FONT));
    }
    let omission = Arc::new(OnceLock::new());
    let noted = omission.clone();
    let note = move |warning| {
        match warning {
            InterpreterWarning::UnsupportedFont => noted.get_or_init(|| NO_FONT),
            InterpreterWarning::ImageDecodeFailure => {
                noted.get_or_init(|| "its page has a picture that is damaged, or cannot be read")
            }
            _ => return,
        };
    };
    let interpreter = InterpreterSettings {
        warning_sink: Arc::new(note),
        ..InterpreterSettings::default()
    };

    let (width, height) = page.render_dimensions();
    let scale = SCALE
        .min((USEFUL_PIXELS as f32 / (width * height)).sqrt())
        .min(f32::from(u16::MAX / 2) / width.max(height));
    let settings = PixmapSettings {
        x_scale: scale,
        y_scale: scale,
        bg_color: WHITE,
    };
    let pixmap = hayro::render(
        page,
        &RenderCache::new(),
        &interpreter,
        &RenderSettings::default(),
        &settings,
    );
    if let Some(reason) = omission.get() {
        return Err(Error::new(*reason));
    }
    let pixels = RgbaImage::from_raw(
        pixmap.width().into(),
        pixmap.height().into(),
        pixmap.data_as_u8_slice().to_vec(),
    );
    picture::encode(&DynamicImage::from(pixels.context("its page cannot be drawn")?).into_rgb8())
}

#[derive(Default)]
struct TextReader {
    text: String,
    /// Where the last glyph starts and ends on the page.
    last: Option<(Point, Point)>,
    /// Those that are meant to be seen.
    letters: usize,
    shapeless_letters: usize,
}

impl Device<'_> for TextReader {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, '_>, props: DrawProps<'_>, mode: &DrawMode) {
        for glyph in run.glyphs() {
            if !matches!(mode, DrawMode::Invisible) {
                self.count_letter(glyph);
            }
            let to_page = props.transform * glyph.transform();
            let start = to_page * Point::ZERO;
            let advance = match &**glyph {
                Glyph::Outline(outline) => outline.advance_width(),
                Glyph::Type3(drawn) => drawn.advance_width(),
            };
            let end = to_page * Point::new(advance.map_or(EM / 2.0, f64::from), 0.0);
            if let Some((last_start, last_end)) = self.last.replace((start, end)) {
                // A glyph that is filled and then stroked comes twice.
                if last_start == start && last_end == end {
                    continue;
                }
                self.separate(to_page.inverse() * last_end);
            }
            match glyph.as_unicode() {
                Some(BfString::Char(letter)) => self.text.push(letter),
                Some(BfString::String(letters)) => self.text += &letters,
                None => self.text.push(char::REPLACEMENT_CHARACTER),
            }
        }
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'_>, _: &DrawMode) {}
    fn draw_image(&mut self, _: Image<'_, '_>, _: ImageDrawProps<'_>) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(
        &mut self,
        _: f32,
        _: Option<SoftMask<'_>>,
        _: BlendMode,
        _: bool,
        _: bool,
    ) {
    }
    fn pop_transparency_group(&mut self) {}
}

impl TextReader {
    fn count_letter(&mut self, glyph: &Glyph<'_>) {
        if matches!(glyph.as_unicode(), Some(BfString::Char(letter)) if letter.is_alphanumeric()) {
            self.letters += 1;
            self.shapeless_letters +=
                usize::from(matches!(glyph, Glyph::Outline(shape) if shape.outline().is_empty()));
        }
    }

    /// `last_end` is where the last glyph ends, as seen from the next one.
    fn separate(&mut self, last_end: Point) {
        if last_end.y.abs() > EM * 0.6 {
            self.text.truncate(self.text.trim_end_matches(' ').len());
            self.text.push('\n');
        } else if !(-WORD_GAP..EM).contains(&last_end.x) && !self.text.ends_with(' ') {
            self.text.push(' ');
        }
    }
}
