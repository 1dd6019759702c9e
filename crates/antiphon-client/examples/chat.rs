//! Several turns. The API keeps nothing, so each request holds the whole conversation.

use antiphon_client::{Client, Turn};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    let mut turns = Vec::new();
    for line in ["My name is Ada.", "What is my name?"] {
        turns.push(Turn::user(line));
        let reply = model.chat(turns.clone()).system("Be brief.").await?;
        println!("{reply}");
        turns.push(reply.into());
    }
    Ok(())
}
