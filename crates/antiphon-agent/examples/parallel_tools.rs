//! Calls that run at the same time, watched through the run's events.

use std::time::Duration;

use antiphon_agent::{Agent, Client, Event};

/// The temperature in a city right now.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Temperature {
    city: String,
}

async fn temperature(at: Temperature) -> anyhow::Result<String> {
    tokio::time::sleep(Duration::from_millis(100)).await;
    Ok(format!("{} °C", 3 * at.city.len()))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    let mut agent = Agent::new(model).tool("temperature", temperature);
    let mut run = agent.run("Is it warmer in Paris or in Oslo?");
    while let Some(event) = run.next_event().await {
        match event {
            Event::ToolCall { call } => println!("started {}", call.input),
            Event::ToolResult { .. } => println!("finished one"),
            _ => {}
        }
    }
    println!("{}", run.await?);
    Ok(())
}
