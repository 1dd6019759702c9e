use anthropic::types::messages::{MessageCreateParams, MessageParam, Model};

#[tokio::main]
async fn main() -> anthropic::Result<()> {
    let params = MessageCreateParams::new(Model::ClaudeSonnet5_6, [MessageParam::user("Hello")], 1024);
    println!("{}", anthropic::Client::from_env()?.messages().create(params).await?.text());
    Ok(())
}
