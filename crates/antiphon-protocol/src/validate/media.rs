//! The rules on images and PDFs, as far as their bytes in the request can show.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use imagesize::ImageType;

use super::{Rules, Verdict, ensure};
use crate::{ApiError, Block, Request, Source};

const MAX_IMAGE_BASE64_BYTES: usize = 10 * 1024 * 1024;
const MAX_IMAGES: usize = 600;
/// The limit on a model whose window is at most [`SMALL_WINDOW`].
const MAX_IMAGES_IN_SMALL_WINDOW: usize = 100;
const SMALL_WINDOW: u64 = 200_000;
const MAX_SIDE: usize = 8000;
/// The limit in a request with more than [`MANY_IMAGES`].
const MAX_SIDE_AMONG_MANY: usize = 2000;
const MANY_IMAGES: usize = 20;
/// PDF readers look this far for the header.
const PDF_HEADER_WITHIN: usize = 1024;

pub(super) fn check(request: &Request, rules: Rules) -> Verdict {
    let images = request.nested_blocks().filter(|(_, block)| matches!(block, Block::Image(_))).count();
    let is_small = rules.model().is_some_and(|model| model.context_window <= SMALL_WINDOW);
    let limit = if is_small { MAX_IMAGES_IN_SMALL_WINDOW } else { MAX_IMAGES };
    ensure(images <= limit, format_args!("messages: too many images: {images} > {limit} maximum"))?;
    let max_side = if images > MANY_IMAGES { MAX_SIDE_AMONG_MANY } else { MAX_SIDE };
    for (at, block) in request.nested_blocks() {
        let source = match block {
            Block::Image(image) => &image.source,
            Block::Document(document) => &document.source,
            _ => continue,
        };
        let verdict = match (block, source) {
            (_, Source::Url { url, .. }) => {
                let is_https =
                    url.get(.."https://".len()).is_some_and(|it| it.eq_ignore_ascii_case("https://"));
                ensure(is_https, "Only HTTPS URLs are supported.")
            }
            (Block::Image(_), Source::Base64 { media_type, data, .. }) => image(media_type, data, max_side),
            (_, Source::Base64 { data, .. }) => pdf(data),
            _ => Ok(()),
        };
        verdict.map_err(|error| {
            let message = format!("{at}.{}.source.{}: {}", block.tag(), source.tag(), error.message);
            ApiError { message, ..error }
        })?;
    }
    Ok(())
}

fn decode(data: &str) -> Result<Vec<u8>, ApiError> {
    STANDARD.decode(data).map_err(|_| ApiError::invalid("invalid base64 data"))
}

fn image(media_type: &str, data: &str, max_side: usize) -> Verdict {
    ensure(
        data.len() <= MAX_IMAGE_BASE64_BYTES,
        format_args!("image exceeds 10 MB maximum: {} bytes > {MAX_IMAGE_BASE64_BYTES} bytes", data.len()),
    )?;
    let bytes = decode(data)?;
    let unreadable = || ApiError::invalid("Could not process image").with_code("media_processing_failed");
    let actual = image_media_type(&bytes).ok_or_else(unreadable)?;
    ensure(
        actual == media_type,
        format_args!(
            "The image was specified using the {media_type} media type, \
             but the image appears to be a {actual} image"
        ),
    )?;
    let size = imagesize::blob_size(&bytes).map_err(|_| unreadable())?;
    ensure(
        size.width.max(size.height) <= max_side,
        format_args!("At least one of the image dimensions exceed max allowed size: {max_side} pixels"),
    )
    .map_err(|error| error.with_code("image_dimensions_too_large"))
}

fn pdf(data: &str) -> Verdict {
    ensure(pdf_header(&decode(data)?).is_some(), "The PDF specified was not valid.")
}

/// The media type of an image, if it is of a kind that the API takes.
pub fn image_media_type(content: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(content).ok()? {
        ImageType::Gif => Some("image/gif"),
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Png => Some("image/png"),
        ImageType::Webp => Some("image/webp"),
        _ => None,
    }
}

/// Where a PDF's header starts, if it is as early as readers require.
pub fn pdf_header(content: &[u8]) -> Option<usize> {
    content.windows(5).take(PDF_HEADER_WITHIN).position(|bytes| bytes == b"%PDF-")
}
