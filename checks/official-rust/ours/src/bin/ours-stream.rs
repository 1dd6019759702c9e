//! The twin of `official-stream`, on antiphon's client.

#[tokio::main(flavor = "current_thread")]
async fn main() -> antiphon_client::Result<()> {
    let mut reply =
        antiphon_client::Client::from_env()?.model("claude-sonnet-5-6").ask("Hello").stream().await?;
    let mut events = 0;
    while reply.next_event().await?.is_some() {
        events += 1;
    }
    let message = reply.finish().await?;
    let arguments: usize =
        message.tool_uses().filter_map(|call| call.input["text"].as_str()).map(str::len).sum();
    println!("{events} {}", message.text().len() + arguments);
    Ok(())
}
