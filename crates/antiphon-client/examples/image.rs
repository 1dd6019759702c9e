//! A question about an image: `cargo run --example image -- photo.jpg`. A PDF works the same way.

use antiphon_client::Client;
use anyhow::Context;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).context("name an image")?;
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    println!("{}", model.ask("What is in this picture?").attach_file(path)?.await?);
    Ok(())
}
