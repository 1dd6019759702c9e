//! The rules on cache markers.

use super::{Verdict, ensure};
use crate::{ApiError, Request, Ttl};

const MAX_MARKERS: usize = 4;

pub(super) fn check(request: &Request) -> Verdict {
    for (at, block) in request.blocks().filter(|(_, block)| block.as_tool_result().is_some()) {
        ensure(
            block.children().iter().all(|child| child.marker().is_none()),
            format_args!(
                "{at}.tool_result.content: cache_control belongs on the `tool_result`, not inside it."
            ),
        )?;
    }
    let markers = request.markers();
    ensure(
        markers.len() <= MAX_MARKERS,
        format_args!(
            "A maximum of {MAX_MARKERS} blocks with cache_control may be provided. Found {}.",
            markers.len()
        ),
    )?;
    if let Some((automatic, (at, ttl))) = request.cache_control.as_ref().zip(markers.last()) {
        ensure(
            automatic.lifetime() == *ttl,
            format_args!(
                "{at}.cache_control.ttl: must match the top-level cache_control, which marks this block"
            ),
        )?;
    }
    match markers.windows(2).find(|pair| pair[0].1 == Ttl::FiveMinutes && pair[1].1 == Ttl::OneHour) {
        Some(pair) => Err(ApiError::invalid(format!(
            "{}.cache_control.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' \
             cache_control block. Note that blocks are processed in the following order: `tools`, \
             `system`, `messages`.",
            pair[1].0
        ))),
        None => Ok(()),
    }
}
