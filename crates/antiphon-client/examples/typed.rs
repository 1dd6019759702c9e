//! A reply as a Rust value. The schema comes from the type.

use antiphon_client::Client;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Order {
    product: String,
    /// How many packs.
    quantity: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    let order: Order = model.ask("Two bags of green tea").parse().await?;
    println!("{} x {}", order.quantity, order.product);
    Ok(())
}
