//! Text as it is written, and then the whole message.

use std::io::Write;

use antiphon_client::Client;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    let mut reply = model.ask("Tell a story").max_tokens(300).stream().await?;
    while let Some(text) = reply.next_text().await? {
        print!("{text}");
        std::io::stdout().flush()?;
    }
    println!("\n({} tokens)", reply.finish().await?.usage.output_tokens);
    Ok(())
}
