//! Grammars against a real model that is too weak to follow a schema by itself.

use fastrand::Rng;

use super::*;
use crate::{Engine, Generation, Output, Settings};

const SCHEMAS: u64 = 200;

/// Shows the model no schema, so that the grammar gets no help and the time goes on replies.
const BLIND: &str = "<|im_start|>user\nCall a tool.<|im_end|>\n<|im_start|>assistant\n\n";

fn collect(generation: Generation) -> Generated {
    let mut pieces = Vec::new();
    for output in generation {
        match output {
            Output::Started { .. } => {}
            Output::Piece(piece) => pieces.push(piece),
            Output::Finished { stop, .. } => {
                return Generated { tokens: Vec::new(), choices: 0, pieces, stop };
            }
            Output::Failed(why) => panic!("{why:?}"),
        }
    }
    panic!("the engine stopped");
}

#[test]
#[ignore = "needs ANTIPHON_TEST_MODEL"]
fn on_real_weights_every_finished_call_matches_its_schema() {
    let settings = Settings { context: Some(1024), chat_template: Some(BLIND.into()), ..Settings::default() };
    let engine = Engine::load(&place("ANTIPHON_TEST_MODEL"), &settings).unwrap();
    let start = |seed| {
        let schema = generated::tool_schema(&mut Rng::with_seed(seed));
        let request = request(json!({
            "tools": [{"name": "set", "input_schema": schema, "strict": true}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
            "max_tokens": 200, "temperature": 1, "top_p": 1, "top_k": 0,
        }));
        (
            seed,
            schema,
            engine
                .generate(engine.render(&request).unwrap(), "test", crate::Priority::Interactive, &[])
                .unwrap(),
        )
    };
    let mut finished = 0;
    for (seed, schema, generation) in (0..SCHEMAS).map(start).collect::<Vec<_>>() {
        let reply = collect(generation).summary();
        if reply[1] == "tool_use" {
            assert!(generated::matches(&schema, &reply[0]["set"]), "seed {seed}: {schema}\n{reply}");
            finished += 1;
        }
    }
    println!("{finished} of {SCHEMAS} calls finished");
    assert!(finished >= SCHEMAS * 9 / 10);
}
