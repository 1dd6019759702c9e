//! Reads and accumulates one stream. Prints its number of events, and the size of what they added up to.

use anthropic::types::messages::{MessageCreateParams, MessageParam, Model};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anthropic::Result<()> {
    let params = MessageCreateParams::new(Model::ClaudeSonnet5_6, [MessageParam::user("Hello")], 1024);
    let mut stream = anthropic::Client::from_env()?.messages().create_stream(params).accumulate().await?;
    let mut events = 0;
    while stream.try_next().await?.is_some() {
        events += 1;
    }
    let message = stream.final_message().await?;
    let arguments: usize =
        message.tool_uses().filter_map(|call| call.input["text"].as_str()).map(str::len).sum();
    println!("{events} {}", message.text().len() + arguments);
    Ok(())
}
