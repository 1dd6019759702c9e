//! The `todo` tool. Each call holds the whole list, so the conversation is its only store.

/// Show your plan for a long task. Send the whole list each time.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct List {
    pub items: Vec<Item>,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Item {
    pub text: String,
    pub status: Status,
}

#[derive(PartialEq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
    Active,
    Done,
}

impl List {
    pub fn summary(&self) -> String {
        let done = self.items.iter().filter(|item| item.status == Status::Done).count();
        format!("{done} of {} done.", self.items.len())
    }
}
