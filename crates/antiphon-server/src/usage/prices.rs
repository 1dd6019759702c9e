//! What tokens cost.

use std::collections::HashMap;

use antiphon_protocol::{ModelTable, Prices, Usage};

use super::shares::shares;

/// The prices of the Claude models, and any that the operator gives.
#[derive(Default)]
pub(crate) struct PriceList {
    pub table: Option<ModelTable>,
    pub given: HashMap<String, Prices>,
}

impl PriceList {
    /// In US dollars. `usage` says which tier served the request, and so whether the batch discount applies.
    pub fn cost(&self, model: &str, usage: &Usage) -> Option<f64> {
        Some(self.of(model)?.cost(usage))
    }

    /// The cost of a whole reply, over those of its models that have a price.
    pub fn total(&self, requested: &str, usage: &Usage) -> Option<f64> {
        shares(requested, usage).filter_map(|(model, spent)| self.cost(model, &spent)).reduce(|a, b| a + b)
    }

    pub fn table(&self) -> &ModelTable {
        self.table.as_ref().unwrap_or_else(|| ModelTable::builtin())
    }

    pub fn of(&self, model: &str) -> Option<&Prices> {
        let claude = self.table().get(model);
        let mut names = claude.iter().flat_map(|claude| claude.aliases.iter().chain([&claude.id]));
        let given = self.given.get(model).or_else(|| names.find_map(|name| self.given.get(name)));
        given.or(claude.map(|claude| &claude.prices))
    }
}
