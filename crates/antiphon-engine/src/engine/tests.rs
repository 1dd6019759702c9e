use std::assert_matches;

use antiphon_protocol::{ErrorKind, Piece, Turn};

use super::*;
use crate::llama::gguf::Value;
use crate::source::tiny::{self, Architecture};

fn load(settings: &Settings) -> Result<Engine, Error> {
    load_with(settings, &[])
}

fn load_with(settings: &Settings, metadata: &[(&str, Value)]) -> Result<Engine, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    tiny::write_with(Architecture::Llama, file.path(), metadata);
    Engine::load(file.path(), settings)
}

fn ask(engine: &Engine, max_tokens: u64) -> Result<Generation, ApiError> {
    let rendered = engine.render(&Request::new("tiny", max_tokens, [Turn::user("Hello")]))?;
    engine.generate(rendered, "default", Priority::Interactive, &[])
}

#[test]
fn the_most_requests_that_settings_allow_run_at_once() {
    let engine = load(&Settings { parallel: 64, threads: Some(1), ..Settings::default() }).unwrap();
    let replies: Vec<_> = (0..64).map(|_| ask(&engine, 3).unwrap()).collect();
    assert!(replies.into_iter().all(|reply| matches!(reply.last(), Some(Output::Finished { .. }))));
}

#[test]
fn a_full_queue_is_overloaded_until_a_place_is_free() {
    let engine = load(&Settings { parallel: 1, queue: 1, threads: Some(1), ..Settings::default() }).unwrap();
    let lane = Lane { workspace: Workspace::named("default"), priority: Priority::Interactive };
    let places = [(); 2].map(|()| engine.places.take(lane).unwrap());
    assert_eq!(ask(&engine, 1).err().map(|error| error.kind), Some(ErrorKind::Overloaded));
    drop(places);
    for _ in 0..3 {
        assert_matches!(ask(&engine, 1).unwrap().last(), Some(Output::Finished { output_tokens: 1, .. }));
    }
}

#[test]
fn a_context_beyond_the_models_training_is_refused() {
    let error = load(&Settings { context: Some(1 << 30), ..Settings::default() }).err().unwrap();
    assert!(error.to_string().contains("that this model was trained on"), "{error}");
}

#[test]
fn tokens_that_the_file_suppresses_are_never_sampled() {
    let all_but_one = (0..tiny::VOCABULARY.cast_signed()).filter(|&token| token != i32::from(b'a'));
    let metadata = [("tokenizer.ggml.suppress_tokens", Value::I32s(all_but_one.collect()))];
    let engine = load_with(&Settings { threads: Some(1), ..Settings::default() }, &metadata).unwrap();
    let texts = ask(&engine, 5).unwrap().filter_map(|output| match output {
        Output::Piece(Piece::Text(text)) => Some(text),
        _ => None,
    });
    assert_eq!(texts.collect::<String>(), "aaaaa");
}

#[test]
fn a_recommended_temperature_that_is_not_a_number_is_ignored() {
    let metadata = [("general.sampling.temp", Value::F32(f32::NAN))];
    assert_eq!(load_with(&Settings::default(), &metadata).unwrap().sampling, FALLBACK_SAMPLING);
}
