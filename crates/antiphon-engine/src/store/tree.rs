//! A radix tree that tells how far each stored token sequence agrees with a prompt.

use crate::Token;
use crate::model::common_prefix;

/// Values filed under token sequences. Sequences with a common start store it once.
///
/// Nodes live in one vector, so that no operation recurses however deep the tree grows.
pub(super) struct PrefixTree<V> {
    nodes: Vec<Node<V>>,
    vacant: Vec<usize>,
}

struct Node<V> {
    edge: Vec<Token>,
    children: Vec<usize>,
    /// The values whose sequence ends with this node's edge.
    values: Vec<V>,
}

const ROOT: usize = 0;

impl<V> Node<V> {
    fn new(edge: Vec<Token>) -> Self {
        Self { edge, children: Vec::new(), values: Vec::new() }
    }
}

impl<V> Default for PrefixTree<V> {
    fn default() -> Self {
        Self { nodes: vec![Node::new(Vec::new())], vacant: Vec::new() }
    }
}

impl<V: Copy> PrefixTree<V> {
    pub fn insert(&mut self, mut tokens: &[Token], value: V) {
        let mut at = ROOT;
        while let Some(first) = tokens.first() {
            let found = self.nodes[at].children.iter().find(|&&child| self.nodes[child].edge[0] == *first);
            let child = found.copied().unwrap_or_else(|| self.add_child(at, Node::new(tokens.to_vec())));
            let common = common_prefix(&self.nodes[child].edge, tokens);
            if common < self.nodes[child].edge.len() {
                let upper = Node::new(self.nodes[child].edge.drain(..common).collect());
                let lower = std::mem::replace(&mut self.nodes[child], upper);
                self.add_child(child, lower);
            }
            (at, tokens) = (child, &tokens[common..]);
        }
        self.nodes[at].values.push(value);
    }

    /// Every value whose sequence starts like `tokens`, with the length of the common start.
    pub fn matches(&self, tokens: &[Token]) -> Vec<(V, usize)> {
        let mut found = Vec::new();
        // A node, how many tokens lead to it, and how many of those agree.
        let mut pending = vec![(ROOT, 0, 0)];
        while let Some((at, depth, mut common)) = pending.pop() {
            let node = &self.nodes[at];
            if common == depth {
                common += common_prefix(&node.edge, &tokens[depth..]);
            }
            if common > 0 || at == ROOT {
                found.extend(node.values.iter().map(|&value| (value, common)));
                pending.extend(node.children.iter().map(|&child| (child, depth + node.edge.len(), common)));
            }
        }
        found
    }

    /// Removes the values that fail `keep`, and the nodes that only they needed.
    pub fn retain(&mut self, mut keep: impl FnMut(&V) -> bool) {
        let mut parents_first = vec![ROOT];
        let mut next = 0;
        while let Some(&at) = parents_first.get(next) {
            parents_first.extend(&self.nodes[at].children);
            next += 1;
        }
        for &at in parents_first.iter().rev() {
            self.nodes[at].values.retain(&mut keep);
            for child in std::mem::take(&mut self.nodes[at].children) {
                if self.nodes[child].values.is_empty() && self.nodes[child].children.is_empty() {
                    self.nodes[child] = Node::new(Vec::new());
                    self.vacant.push(child);
                } else {
                    self.nodes[at].children.push(child);
                }
            }
        }
    }

    fn add_child(&mut self, parent: usize, node: Node<V>) -> usize {
        let at = self.vacant.pop().unwrap_or(self.nodes.len());
        match self.nodes.get_mut(at) {
            Some(place) => *place = node,
            None => self.nodes.push(node),
        }
        self.nodes[parent].children.push(at);
        at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_list_and_frees_its_nodes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut sequence = || -> Vec<Token> { (0..rng.usize(1..12)).map(|_| rng.u32(0..3)).collect() };
        let (mut tree, mut list) = (PrefixTree::default(), Vec::new());
        for id in 0..2000_usize {
            let (tokens, prompt) = (sequence(), sequence());
            tree.insert(&tokens, id);
            list.push((id, tokens));
            if id % 20 == 0 {
                tree.retain(|other| (other + id) % 3 != 0);
                list.retain(|(other, _)| (other + id) % 3 != 0);
            }
            let expected = list.iter().map(|(id, tokens)| (*id, common_prefix(tokens, &prompt)));
            let mut found = tree.matches(&prompt);
            found.sort_unstable();
            assert_eq!(found, expected.filter(|&(_, common)| common > 0).collect::<Vec<_>>());
        }
        tree.retain(|_| false);
        assert_eq!(tree.nodes.len() - tree.vacant.len(), 1);
    }
}
