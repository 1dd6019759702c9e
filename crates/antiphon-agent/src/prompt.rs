//! Builds each request so that it extends the one before it, with cache markers where they will hit.

use antiphon_client::protocol::CacheControl;
use antiphon_client::{Block, Request};

use crate::agent::Settings;
use crate::{History, MissCause};

/// The API's limit for one request.
const MAX_MARKERS: usize = 4;

/// A request without its messages.
pub(crate) fn preamble(settings: &Settings) -> Request {
    let mut request = Request { messages: Vec::new(), ..settings.template.clone() };
    for tool in settings.tools.values() {
        request.tools.get_or_insert_default().push(tool.definition.clone());
    }
    // A string turns into an array when it gets a marker, so it is an array from the start.
    request.system = request.system.map(|system| system.into_blocks().into());
    request
}

/// The request for the history as it stands.
///
/// The marker at its end writes the cache for the next turn. The one where the last request ended
/// reads it, even after more new blocks than the server looks back over. The one after the system
/// prompt serves other conversations, and this one after a compaction.
pub(crate) fn request(settings: &Settings, history: &History) -> Request {
    let mut request = Request { messages: history.turns().to_vec(), ..preamble(settings) };
    let marker = CacheControl { ttl: settings.cache_ttl.clone(), ..CacheControl::default() };
    let has_room = |request: &Request| request.markers().len() < MAX_MARKERS;

    let last_request = history.measured().map_or(0, |measured| measured.turns);
    for turns in [request.messages.len(), last_request] {
        if has_room(&request) {
            mark_last(request.messages[..turns].iter_mut().flat_map(|turn| turn.content.iter_mut()), &marker);
        }
    }
    if has_room(&request) && !mark_last(request.system.iter_mut().flat_map(|it| it.iter_mut()), &marker) {
        let last_tool = request.tools.iter_mut().flatten().rfind(|tool| !tool.is_deferred());
        if let Some(tool) = last_tool.filter(|tool| tool.marker().is_none()) {
            tool.set_cache_control(Some(marker));
        }
    }
    request
}

/// Whether there was a block to mark. A marker of the caller's own stays.
fn mark_last<'a>(mut blocks: impl DoubleEndedIterator<Item = &'a mut Block>, marker: &CacheControl) -> bool {
    let Some(block) = blocks.rfind(|block| block.is_markable()) else { return false };
    if block.marker().is_none() {
        block.set_cache_control(Some(marker.clone()));
    }
    true
}

/// The first difference between two preambles that costs the cache.
pub(crate) fn change(old: &Request, new: &Request) -> Option<MissCause> {
    let settings = |it: &Request| (it.thinking.clone(), it.tool_choice.clone(), it.output_config.clone());
    let differences = [
        (old.model != new.model, MissCause::Model),
        // Key order reaches the prompt, and `==` on JSON ignores it.
        (serde_json::to_string(&old.tools).ok() != serde_json::to_string(&new.tools).ok(), MissCause::Tools),
        (old.system != new.system, MissCause::System),
        (settings(old) != settings(new), MissCause::Settings),
    ];
    differences.into_iter().find_map(|(differs, cause)| differs.then_some(cause))
}
