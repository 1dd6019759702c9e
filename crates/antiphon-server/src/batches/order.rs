//! The order in which a batch runs: as it was sent, except that an item follows those whose prompt starts
//! like its own, so that the shared part is still cached when its turn comes.
//!
//! Prompts are cut into ever longer stretches, and form a tree of them. Each node is named after the first
//! item that reached it, so sorting items by their paths walks the tree depth first.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

/// Sharing less than this saves nothing worth a change of order.
const FIRST_STRETCH: usize = 256;

#[derive(Default)]
pub(super) struct Order {
    /// The first item to have each prefix, by the prefix's hash.
    firsts: HashMap<u64, u32>,
    items: u32,
}

impl Order {
    /// Bytes by which the next item sorts. `prompt` is its parts in the order in which a model reads them.
    pub fn rank<'a>(&mut self, prompt: impl IntoIterator<Item = &'a str>) -> Vec<u8> {
        let (item, mut path) = (self.items, Vec::new());
        self.items += 1;
        let (mut hasher, mut length, mut cut) = (DefaultHasher::new(), 0, FIRST_STRETCH);
        for mut part in prompt.into_iter().map(str::as_bytes) {
            while let Some((stretch, rest)) = part.split_at_checked(cut - length) {
                hasher.write(stretch);
                (part, length, cut) = (rest, cut, cut + (cut / 4).max(FIRST_STRETCH));
                let first = *self.firsts.entry(hasher.finish()).or_insert(item);
                path.extend(Some(first).filter(|first| *first != item));
            }
            hasher.write(part);
            length += part.len();
        }
        path.push(item);
        path.into_iter().flat_map(u32::to_be_bytes).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The indexes of `prompts` in the order in which they would run.
    fn arranged(prompts: &[String]) -> Vec<usize> {
        let mut order = Order::default();
        let mut ranked: Vec<_> = prompts.iter().map(|prompt| order.rank([&**prompt])).zip(0..).collect();
        ranked.sort();
        assert!(ranked.windows(2).all(|pair| pair[0].0 != pair[1].0));
        ranked.into_iter().map(|(_, index)| index).collect()
    }

    /// Each letter stands for a part twice as long as all before it.
    fn prompt(letters: &str) -> String {
        letters
            .chars()
            .zip([1000, 2000, 6000])
            .map(|(letter, length)| letter.to_string().repeat(length))
            .collect()
    }

    #[test]
    fn items_that_share_nothing_keep_their_order() {
        assert_eq!(arranged(&["c", "b", "", "a", ""].map(prompt)), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn an_item_follows_those_that_it_shares_most_with() {
        assert_eq!(arranged(&["sa", "ta", "sb", "sa", "tb", "sb"].map(prompt)), [0, 3, 2, 5, 1, 4]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn every_shared_prefix_is_one_unbroken_run(names in prop::collection::vec("[ab]{3}", 1..20)) {
            let order = arranged(&names.iter().map(|name| prompt(name)).collect::<Vec<_>>());
            for depth in 1..=3 {
                let mut runs: Vec<_> = order.iter().map(|index| &names[*index][..depth]).collect();
                runs.dedup();
                prop_assert_eq!(runs.len(), runs.iter().collect::<std::collections::HashSet<_>>().len());
            }
        }
    }
}
