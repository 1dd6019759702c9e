//! Which models a source serves, and what callers call them.

/// Pairs of the name here and the id at the source. Both may end in `*`, which stands for the same text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names(Vec<(String, String)>);

impl Names {
    pub fn add(&mut self, ours: String, theirs: String) {
        self.0.push((ours, theirs));
    }

    /// With no pairs, every model is served under its own id.
    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    /// The names that are spelt out.
    pub fn exact(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(ours, _)| ours.as_str()).filter(|ours| !is_pattern(ours))
    }

    /// The source's id for a caller's name.
    pub fn theirs(&self, name: &str) -> Option<String> {
        if self.is_everything() {
            return Some(name.to_owned());
        }
        closest(&self.0, name).map(|((_, theirs), rest)| fill(theirs, rest))
    }

    /// The callers' names for one of the source's ids.
    pub fn ours(&self, id: &str) -> Vec<String> {
        if self.is_everything() {
            return vec![id.to_owned()];
        }
        let reversible = self.0.iter().filter(|(ours, theirs)| is_pattern(ours) == is_pattern(theirs));
        reversible.filter_map(|(ours, theirs)| Some(fill(ours, rest(theirs, id)?))).collect()
    }
}

pub(crate) fn is_pattern(name: &str) -> bool {
    name.ends_with('*')
}

/// The entry whose pattern spells out most of `name`, and what its `*` stands for.
pub(crate) fn closest<'a, T>(
    entries: &'a [(String, T)],
    name: &'a str,
) -> Option<(&'a (String, T), &'a str)> {
    let matching = entries.iter().filter_map(|entry| Some((entry, rest(&entry.0, name)?)));
    matching.min_by_key(|((pattern, _), rest)| (is_pattern(pattern), rest.len()))
}

fn rest<'a>(pattern: &str, name: &'a str) -> Option<&'a str> {
    match pattern.strip_suffix('*') {
        Some(start) => name.strip_prefix(start),
        None => (pattern == name).then_some(""),
    }
}

pub(crate) fn fill(pattern: &str, rest: &str) -> String {
    pattern.strip_suffix('*').map_or_else(|| pattern.to_owned(), |start| format!("{start}{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_pair_renames_a_model_in_either_direction() {
        let pairs = [("claude-*", "global.claude-*"), ("claude-old-*", "old"), ("claude-old-1", "old-v1:0")];
        let names = Names(pairs.map(|(ours, theirs)| (ours.into(), theirs.into())).into());
        let theirs = ["claude-new", "claude-old-2", "claude-old-1", "gpt"].map(|name| names.theirs(name));
        assert_eq!(
            theirs.each_ref().map(Option::as_deref),
            [Some("global.claude-new"), Some("old"), Some("old-v1:0"), None]
        );
        assert_eq!(names.ours("global.claude-new"), ["claude-new"]);
        assert_eq!(names.ours("old-v1:0"), ["claude-old-1"]);
        assert!(names.ours("old").is_empty());
    }
}
