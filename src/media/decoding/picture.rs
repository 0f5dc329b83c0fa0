//! Pictures: upright, without transparency, and no larger than models use.

use std::borrow::Cow;
use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage,
};
use tiff::tags::ByteOrder;

use crate::error::{Context, Error, Result};
use crate::media::Picture;

/// Above a phone's largest photograph.
const MAX_PIXELS: u64 = 250_000_000;
const MAX_DECODED_BYTES: u64 = 1 << 30;
/// Models scale a larger picture down themselves, or would fill their context with it.
pub(super) const USEFUL_PIXELS: u64 = 2048 * 2048;
pub(super) const MAX_PAGES: usize = 20_000;
const QUALITY: u8 = 92;
const DAMAGED: &str = "it is damaged, or no picture that llmjob can read";

pub(crate) fn is_one(bytes: &[u8]) -> bool {
    image::guess_format(bytes).is_ok_and(|format| format.reading_enabled())
}

/// Where each page of a TIFF file is described, and the order of that file's bytes.
fn tiff_pages(bytes: &[u8]) -> Result<(Vec<u64>, ByteOrder)> {
    let mut decoder = tiff::decoder::Decoder::new(Cursor::new(bytes)).context(DAMAGED)?;
    let mut pages = Vec::new();
    loop {
        pages.push(decoder.ifd_pointer().context(DAMAGED)?.0);
        if !decoder.more_images() {
            return Ok((pages, decoder.byte_order()));
        }
        if pages.len() == MAX_PAGES {
            return Err(Error::new(format!("it has more than {MAX_PAGES} pages")));
        }
        decoder.next_image().context(DAMAGED)?;
    }
}

pub(crate) fn count_pages(bytes: &[u8]) -> Result<usize> {
    match image::guess_format(bytes) {
        Ok(ImageFormat::Tiff) => Ok(tiff_pages(bytes)?.0.len()),
        _ => Ok(1),
    }
}

/// The decoder reads only a TIFF file's first page, so this makes the file's header point at the wanted one.
fn with_page_first(bytes: &[u8], page: usize) -> Result<Vec<u8>> {
    const BIG_TIFF: u8 = 43;
    let (pages, order) = tiff_pages(bytes)?;
    let offset = pages.get(page - 1).context("it has lost that page")?;
    let width = if bytes[2..4].contains(&BIG_TIFF) {
        8
    } else {
        4
    };
    let mut bytes = bytes.to_vec();
    let pointer = bytes.get_mut(width..2 * width).context(DAMAGED)?;
    pointer.copy_from_slice(&offset.to_le_bytes()[..width]);
    if order == ByteOrder::BigEndian {
        pointer.reverse();
    }
    Ok(bytes)
}

/// `page` counts from 1. Without one, the picture must have no others.
pub(crate) fn prepare(bytes: &[u8], page: Option<usize>) -> Result<Picture> {
    let bytes = match page {
        None if count_pages(bytes)? > 1 => {
            return Err(Error::new(
                "it has several pages: give its folder as the input, for a row for each",
            ));
        }
        None | Some(1) => Cow::Borrowed(bytes),
        Some(page) => Cow::Owned(with_page_first(bytes, page)?),
    };
    let format = image::guess_format(&bytes).ok().context(DAMAGED)?;
    // The decoder would fill what is missing with grey.
    if format == ImageFormat::Jpeg && !is_whole_jpeg(&bytes) {
        return Err(Error::new("it is damaged: the file is cut short"));
    }
    let mut reader = ImageReader::with_format(Cursor::new(&*bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().context(DAMAGED)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if pixels > MAX_PIXELS || decoder.total_bytes() > MAX_DECODED_BYTES {
        return Err(Error::new(format!(
            "it has {width} by {height} pixels, and the limit is {} million, in 1 GiB",
            MAX_PIXELS / 1_000_000
        )));
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let is_plain = [ColorType::Rgb8, ColorType::L8]
        .map(Into::into)
        .contains(&decoder.original_color_type());
    let mut picture = DynamicImage::from_decoder(decoder).context(DAMAGED)?;

    let is_as_wanted = is_plain
        && !picture.has_alpha()
        && orientation == Orientation::NoTransforms
        && pixels <= USEFUL_PIXELS;
    if is_as_wanted && matches!(format, ImageFormat::Jpeg | ImageFormat::Png) {
        return Ok(Picture {
            media_type: format.to_mime_type(),
            bytes: bytes.into_owned(),
        });
    }
    if pixels > USEFUL_PIXELS {
        let scale = (USEFUL_PIXELS as f64 / pixels as f64).sqrt();
        let scaled = |length: u32| ((f64::from(length) * scale) as u32).max(1);
        picture = picture.thumbnail_exact(scaled(width), scaled(height));
    }
    picture.apply_orientation(orientation);
    use_full_range(&mut picture);
    encode(&on_white(picture))
}

/// Its last scan must be followed by the mark that ends a picture. A phone may put a film after that.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: [u8; 2] = [0xFF, 0xDA];
    const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
    let ends = memchr::memmem::find_iter(bytes, &END_OF_IMAGE).count();
    let starts = memchr::memmem::find_iter(bytes, &[0xFF, 0xD8, 0xFF]).count();
    let last_scan = memchr::memmem::rfind(bytes, &START_OF_SCAN);
    ends >= starts || memchr::memmem::rfind(bytes, &END_OF_IMAGE) > last_scan
}

/// Scanners and microscopes save 10, 12 or 14 bits in 16, which would look black.
fn use_full_range(picture: &mut DynamicImage) {
    let samples: &mut [u16] = match picture {
        DynamicImage::ImageLuma16(grey) => grey,
        DynamicImage::ImageRgb16(colour) => colour,
        _ => return,
    };
    let brightest = samples.iter().copied().max().unwrap_or_default();
    let unused_bits = (brightest.leading_zeros() / 2 * 2).min(8);
    for sample in samples {
        *sample <<= unused_bits;
    }
}

/// Engines drop the transparency, which leaves black text on black.
fn on_white(picture: DynamicImage) -> RgbImage {
    if !picture.has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture.get_pixel(x, y).0;
        Rgb([red, green, blue]
            .map(|value| 255 - (u16::from(255 - value) * u16::from(alpha) / 255) as u8))
    })
}

pub(super) fn encode(picture: &RgbImage) -> Result<Picture> {
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, QUALITY)
        .encode_image(picture)
        .context("it cannot be written as JPEG")?;
    Ok(Picture {
        media_type: ImageFormat::Jpeg.to_mime_type(),
        bytes,
    })
}
