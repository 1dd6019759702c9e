//! The official crate against `antiphon serve --script script.json`, at `ANTHROPIC_BASE_URL`.

use anthropic::types::messages::{
    ContentBlock, MessageCountTokensParams, MessageCreateParams, MessageParam, Model, StopReason, Tool,
    ToolInputSchema,
};
use anthropic::types::models::{ModelListParams, ModelRetrieveParams};
use anthropic::{Client, Error};

const MODEL: Model = Model::ClaudeSonnet5_6;

fn ask(text: &str) -> MessageCreateParams {
    MessageCreateParams::new(MODEL, [MessageParam::user(text)], 1024)
}

/// One test, because the script's replies come in order.
#[tokio::test]
async fn the_official_crate_works_against_antiphon() -> anthropic::Result<()> {
    assert!(std::env::var("ANTHROPIC_BASE_URL").is_ok_and(|url| url.starts_with("http://127.0.0.1:")));
    let client = Client::from_env()?;
    let messages = client.messages();

    // A 429 is waited out.
    let reply = messages.create(ask("Hi")).await?;
    assert_eq!((reply.text().as_ref(), reply.stop_reason.clone()), ("Hello, 猫.", Some(StopReason::EndTurn)));
    let question =
        MessageCountTokensParams::builder().model(MODEL).messages([MessageParam::user("Hi")]).build();
    let count = messages.count_tokens(question).await?;
    assert_eq!(count.input_tokens, reply.usage.input_tokens);

    // A streamed turn with thinking and a call is taken back as the crate replays it.
    let params = ask("Umbrella?").add_tool(Tool::new("weather", ToolInputSchema::new()));
    let reply = messages.create_stream(&params).accumulate().await?.final_message().await?;
    assert!(matches!(reply.content[..], [ContentBlock::Thinking(_), ContentBlock::ToolUse(_)]));
    let call = reply.tool_uses().next().unwrap();
    assert_eq!((call.name.as_str(), call.input["city"].as_str()), ("weather", Some("Paris")));
    let results = MessageParam::user(vec![call.result("Rain")]);
    let answer = messages.create(params.add_message(reply).add_message(results)).await?;
    assert_eq!(answer.text(), "Take an umbrella.");

    for fault in ["an error event", "a cut"] {
        let stream = messages.create_stream(ask("Hi")).accumulate().await?;
        assert!(stream.final_message().await.is_err(), "{fault} passed for a whole reply");
    }

    let refusal = messages.create(ask("")).await.map_err(Error::from);
    let Err(Error::Api(refusal)) = refusal else { panic!("an empty turn gave {refusal:?}") };
    assert_eq!(refusal.status(), 400);
    assert!(refusal.request_id().is_some_and(|id| id.starts_with("req_")));

    let model = client.models().retrieve(ModelRetrieveParams::new("claude-sonnet-5-6")).await?;
    assert_eq!(model.max_input_tokens, Some(1_000_000));
    assert!(client.models().list(ModelListParams::new()).await?.data.iter().any(|it| it.id == model.id));
    Ok(())
}
