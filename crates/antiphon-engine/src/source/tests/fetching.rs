//! Which file a SPEC leads to, and what is left on disk.

use std::fs;

use serde_json::json;

use super::Machine;
use super::fixture::{Checkpoint, ggufs};
use crate::llama::Weights;
use crate::source::{Fetched, Progress};

const SPLIT: [&str; 2] = ["big-00001-of-00002.gguf", "big-00002-of-00002.gguf"];

#[test]
fn a_gguf_file_is_used_where_it_lies() {
    let machine = Machine::new();
    let folder = machine.save(&ggufs(&["odd name:v2.gguf"]));
    let expected = Fetched { path: machine.path("Model/odd name:v2.gguf"), id: "odd name:v2".into() };
    assert_eq!(machine.fetch(&format!("{folder}/odd name:v2.gguf")), Ok(expected));
    machine.refuses(&format!("{folder}/odd name:v2.gguf:q4_0"), "only a folder or repository takes :QUANT");
}

#[test]
fn any_part_of_a_split_file_leads_to_the_first_and_all_must_be_there() {
    let machine = Machine::new();
    let folder = machine.save(&ggufs(&SPLIT));
    let expected = Fetched { path: machine.path("Model").join(SPLIT[0]), id: "big".into() };
    assert_eq!(machine.fetch(&format!("{folder}/{}", SPLIT[1])), Ok(expected));
    fs::remove_file(machine.path("Model").join(SPLIT[1])).unwrap();
    machine.refuses(&format!("{folder}/{}", SPLIT[0]), SPLIT[1]);
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    let machine = Machine::new();
    for spec in [
        "",
        "smollm",
        "models/missing.gguf",
        "./missing/model",
        "../up",
        "a/b/c",
        "a/b:",
        "a/b:../q",
        "a b/c",
    ] {
        machine.refuses(spec, "is not a file, a folder or a Hugging Face repository");
    }
    let folder = machine.save(&Checkpoint::new().files());
    machine.refuses(&format!("{folder}/model.safetensors"), "is not a GGUF file");
    assert_eq!(machine.hub.state().requests, 0);
}

#[test]
fn a_quantisation_picks_one_model_from_a_gguf_repository() {
    let machine = Machine::with_repository(ggufs(&[
        "m-BF16.gguf",
        "m.f16.gguf",
        "mmproj-m-f16.gguf",
        "m-Q4_0.gguf",
        "m-Q4_0_4_8.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "../m-Q2_K.gguf",
    ]));
    for (quant, files) in [
        ("", &["m-Q4_0.gguf"][..]),
        (":F16", &["m.f16.gguf"]),
        (":m-Q4_K_M.gguf", &["m-Q4_K_M.gguf"]),
        (":ud-q4_k_m", &["m-UD-Q4_K_M.gguf"]),
        (":q8_0", &["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ] {
        let path = machine.fetch(&format!("maker/Model{quant}")).unwrap().path;
        assert_eq!(fs::read_to_string(path).unwrap(), format!("GGUF {}", files[0]));
        assert_eq!(std::mem::take(&mut machine.hub.state().downloads), files);
    }
    machine.refuses("maker/Model:q4_k_m", "put one's name after a colon: m-Q4_K_M, m-UD-Q4_K_M");
    machine.refuses("maker/Model:q2_k", "no GGUF file is labelled q2_k; it holds: Q8_0/m-Q8_0, m-BF16");
}

#[test]
fn a_repository_is_converted_once_and_then_needs_no_network() {
    let machine = Machine::with_repository(Checkpoint { shards: 3, ..Checkpoint::new() }.files());
    let first = machine.fetch("maker/Model").unwrap();
    assert_eq!(first.id, "Model");
    assert_eq!(Weights::load(&first.path).unwrap().metadata("general.file_type").unwrap(), "7");
    let finished =
        |step: &Progress| matches!(step, Progress::Downloading { done, total, .. } if done == total);
    assert!(machine.progress.lock().unwrap().iter().any(finished));

    assert_eq!(machine.fetch("maker/Model:Q8_0").as_ref(), Ok(&first));
    fs::remove_dir_all(machine.path("hub")).unwrap();
    let requests = machine.hub.state().requests;
    assert_eq!(machine.fetch("maker/Model").as_ref(), Ok(&first));
    assert_eq!(machine.fetch("https://huggingface.co/maker/Model:q8_0"), Ok(first));
    assert_eq!((machine.hub.state().requests, machine.conversions()), (requests, 1));
}

#[test]
fn a_part_deleted_from_the_hub_cache_is_fetched_again() {
    let machine = Machine::with_repository(ggufs(&SPLIT));
    let second = machine.fetch("maker/Model").unwrap().path.with_file_name(SPLIT[1]);
    fs::remove_file(second.canonicalize().unwrap()).unwrap();
    machine.fetch("maker/Model").unwrap();
    assert_eq!(machine.hub.state().downloads, [SPLIT[0], SPLIT[1], SPLIT[1]]);
}

#[test]
fn a_refusal_comes_before_the_weights_are_downloaded() {
    let mut checkpoint = Checkpoint::new();
    let machine = Machine::with_repository(checkpoint.files());
    machine.refuses("maker/Model:q9", "cannot quantise to \"q9\"; choose from q2_k");
    assert!(!machine.hub.state().downloads.contains(&"model.safetensors".into()));

    checkpoint.config["architectures"] = json!(["Qwen3ForCausalLM"]);
    let machine = Machine::with_repository(checkpoint.files());
    machine.refuses("maker/Model", "the architecture \"Qwen3ForCausalLM\"; use a GGUF");
    assert!(!machine.hub.state().downloads.contains(&"model.safetensors".into()));
}

#[test]
fn a_missing_or_gated_repository_says_what_to_try() {
    let machine = Machine::new();
    machine.refuses("maker/Model", "neither a GGUF file nor model.safetensors");
    machine.refuses("maker/Other", "check the name");
    Machine { token: "revoked", ..machine }.refuses("maker/Model", "needs HF_TOKEN");
}

#[test]
fn a_broken_download_is_never_used_and_leaves_nothing_once_repeated() {
    let machine = Machine::with_repository(ggufs(&SPLIT));
    for _ in 0..2 {
        machine.hub.state().cut = Some(SPLIT[1]);
        machine.refuses("maker/Model", "cannot download big-00002");
    }
    let second = machine.fetch("maker/Model").unwrap().path.with_file_name(SPLIT[1]);
    assert_eq!(fs::read(second).unwrap(), ggufs(&SPLIT)[SPLIT[1]]);
    assert_eq!(machine.files_in("hub/models--maker--Model/blobs").len(), 2);
}

#[test]
fn concurrent_fetches_share_one_download_and_one_conversion() {
    let machine = Machine::with_repository(Checkpoint::new().files());
    let paths = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| machine.fetch("maker/Model").unwrap().path))
            .map(|thread| thread.join().unwrap())
    });
    assert!(paths.iter().all(|path| *path == paths[0]));
    assert_eq!((machine.hub.state().downloads.len(), machine.conversions()), (5, 1));
    assert_eq!(machine.files_in("shelves"), ["Model-q8_0.gguf", "default.path", "lock"]);
}

#[test]
fn a_changed_folder_is_converted_again_and_replaces_its_old_conversions() {
    let machine = Machine::new();
    let folder = machine.save(&Checkpoint::new().files());
    for quant in ["", ":f16", ""] {
        machine.fetch(&format!("{folder}{quant}")).unwrap();
    }
    assert_eq!(machine.conversions(), 2);
    assert_eq!(machine.files_in("shelves"), ["Model-f16.gguf", "Model-q8_0.gguf", "lock"]);

    fs::write(machine.path("Model/chat_template.jinja"), "new").unwrap();
    let weights = Weights::load(&machine.fetch(&folder).unwrap().path).unwrap();
    assert_eq!(weights.metadata("tokenizer.chat_template").unwrap(), "new");
    assert_eq!(machine.files_in("shelves"), ["Model-q8_0.gguf", "lock"]);
}

#[test]
fn a_failed_or_killed_conversion_leaves_nothing_behind() {
    let (machine, mut checkpoint) = (Machine::new(), Checkpoint::new());
    checkpoint.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1[5] = f32::NAN;
    machine.refuses(&machine.save(&checkpoint.files()), "cannot quantise to q8_0");
    assert_eq!(machine.files_in("shelves"), ["lock"]);

    let shelf = machine.path("shelves").read_dir().unwrap().next().unwrap().unwrap().path();
    super::fixture::save(&ggufs(&["draft", "unquantised"]), &shelf.join("partial"));
    Weights::load(&machine.fetch(&machine.save(&Checkpoint::new().files())).unwrap().path).unwrap();
    assert_eq!(machine.files_in("shelves"), ["Model-q8_0.gguf", "lock"]);
}
