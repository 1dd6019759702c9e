//! Two questions about one long text. The second reads the text from the cache, at a fraction of the price.

use antiphon_client::Client;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    let stock: String =
        (1..=200).map(|shelf| format!("Shelf {shelf} holds {} jars.\n", shelf * 7 % 31)).collect();
    for question in ["How many jars are on shelf 3?", "And on shelf 150?"] {
        let reply = model.ask(question).system(&stock).cached().await?;
        let share = 100 * reply.usage.cache_read() / reply.usage.prompt_tokens();
        println!("{reply} ({share}% from the cache, ${:.4})", model.cost(&reply).unwrap_or(0.0));
    }
    Ok(())
}
