//! One call.

use antiphon_client::Client;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    println!("{}", model.ask("Why is the sky blue?").await?);
    Ok(())
}
