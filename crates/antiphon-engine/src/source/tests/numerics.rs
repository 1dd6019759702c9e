//! What llama.cpp computes from the files that we write.

use std::f32::consts::TAU;
use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use super::Machine;
use super::fixture::{Checkpoint, HEAD, VOCABULARY, WIDTH};
use crate::Token;
use crate::llama::{Context, Weights};
use crate::model::{Model, Run, Shape};
use crate::source::tiny::{self, Architecture};

/// The logits after `tokens`.
fn logits(path: &Path, tokens: &[Token]) -> Vec<f32> {
    let weights = Arc::new(Weights::load(path).unwrap());
    let shape = Shape { memory: weights.memory(), cells: 256, sequences: 1 };
    let mut context = Context::new(weights, shape, 1).unwrap();
    let run = Run { seq: 0, position: 0, tokens: tokens.into(), outputs: 1 };
    assert!(context.pass(&[run], &|| false).unwrap());
    context.logits(tokens.len() - 1).to_vec()
}

fn text(length: usize) -> Vec<Token> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..length).map(|_| random.u32(..256)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The size of the difference, as a share of the size of `expected`.
fn distance(expected: &[f32], found: &[f32]) -> f32 {
    assert_eq!(expected.len(), found.len());
    let difference: Vec<_> = expected.iter().zip(found).map(|(a, b)| a - b).collect();
    (dot(&difference, &difference) / dot(expected, expected)).sqrt()
}

/// The same logits from the checkpoint itself, by the definition of Llama in transformers.
fn reference(checkpoint: &Checkpoint, tokens: &[Token], scale: fn(f32) -> f32) -> Vec<f32> {
    let tensor =
        |name: &str, part: &str| checkpoint.tensors.get(&format!("{name}.{part}")).map(|(_, data)| data);
    let linear = |name: &str, input: &[f32]| -> Vec<f32> {
        let rows = tensor(name, "weight").unwrap().chunks(input.len()).enumerate();
        let bias = tensor(name, "bias");
        rows.map(|(index, row)| dot(row, input) + bias.map_or(0.0, |bias| bias[index])).collect()
    };
    let norm = |name: &str, input: &[f32]| -> Vec<f32> {
        let size = (dot(input, input) / WIDTH as f32 + 1e-5).sqrt();
        input.iter().zip(tensor(name, "weight").unwrap()).map(|(x, weight)| x / size * weight).collect()
    };
    let add = |state: &mut [f32], more: Vec<f32>| state.iter_mut().zip(more).for_each(|(x, more)| *x += more);

    let (mut state, mut past) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (position, &token) in tokens.iter().enumerate() {
        state = tensor("model.embed_tokens", "weight").unwrap()[token as usize * WIDTH..][..WIDTH].to_vec();
        for (layer, past) in past.iter_mut().enumerate() {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let input = norm(&name("input_layernorm"), &state);
            let [query, key, value] =
                ["q", "k", "v"].map(|x| linear(&name(&format!("self_attn.{x}_proj")), &input));
            past.push((rotate(key, position, scale), value));
            let attended = attend(&rotate(query, position, scale), past);
            add(&mut state, linear(&name("self_attn.o_proj"), &attended));

            let input = norm(&name("post_attention_layernorm"), &state);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| linear(&name(part), &input));
            let inner: Vec<_> =
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            add(&mut state, linear(&name("mlp.down_proj"), &inner));
        }
    }
    let tied = checkpoint.config["tie_word_embeddings"] == true;
    linear(if tied { "model.embed_tokens" } else { "lm_head" }, &norm("model.norm", &state))
}

fn rotate(mut heads: Vec<f32>, position: usize, scale: fn(f32) -> f32) -> Vec<f32> {
    for head in heads.chunks_mut(HEAD) {
        let (first, second) = head.split_at_mut(HEAD / 2);
        for (index, (x, y)) in first.iter_mut().zip(second).enumerate() {
            let frequency = scale(500f32.powf(-2.0 * index as f32 / HEAD as f32));
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        }
    }
    heads
}

/// Two query heads share each key and value head.
fn attend(query: &[f32], past: &[(Vec<f32>, Vec<f32>)]) -> Vec<f32> {
    let heads = query.chunks(HEAD).enumerate().flat_map(|(head, query)| {
        let shared = head / 2 * HEAD..(head / 2 + 1) * HEAD;
        let score = |key: &[f32]| (dot(query, &key[shared.clone()]) / (HEAD as f32).sqrt()).exp();
        let scores: Vec<_> = past.iter().map(|(key, _)| score(key)).collect();
        let total: f32 = scores.iter().sum();
        shared.map(move |at| {
            past.iter().zip(&scores).map(|((_, value), score)| value[at] * score / total).sum::<f32>()
        })
    });
    heads.collect()
}

#[track_caller]
fn assert_faithful(checkpoint: &Checkpoint, scale: fn(f32) -> f32) {
    let machine = Machine::new();
    let path = machine.fetch(&format!("{}:f32", machine.save(&checkpoint.files()))).unwrap().path;
    // llama.cpp keeps keys and values in f16.
    let distance = distance(&reference(checkpoint, &text(40), scale), &logits(&path, &text(40)));
    assert!(distance < 0.01, "{distance}");
}

#[test]
fn a_converted_model_gives_the_logits_of_the_original() {
    assert_faithful(&Checkpoint::new(), |frequency| frequency);
}

#[test]
fn biases_and_an_untied_output_are_converted() {
    let mut checkpoint = Checkpoint::new();
    for (name, (shape, _)) in checkpoint.tensors.clone().iter().filter(|(name, _)| name.contains("_proj")) {
        checkpoint.add(&name.replace("weight", "bias"), &shape[..1]);
    }
    checkpoint.add("lm_head.weight", &[VOCABULARY, WIDTH]);
    for (key, value) in [("attention_bias", true), ("mlp_bias", true), ("tie_word_embeddings", false)] {
        checkpoint.config[key] = json!(value);
    }
    assert_faithful(&checkpoint, |frequency| frequency);
}

#[test]
fn rope_scaling_is_converted() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["rope_scaling"] = json!({"type": "linear", "factor": 4.0});
    assert_faithful(&checkpoint, |frequency| frequency / 4.0);

    checkpoint.config["rope_scaling"] = json!(null);
    checkpoint.config["rope_parameters"] = json!({
        "rope_type": "llama3", "rope_theta": checkpoint.config["rope_theta"].take(), "factor": 8.0,
        "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
    });
    assert_faithful(&checkpoint, |frequency| match TAU / frequency {
        ..16.0 => frequency,
        64.0.. => frequency / 8.0,
        wavelength => {
            let smooth = (64.0 / wavelength - 1.0) / 3.0;
            (1.0 - smooth) * frequency / 8.0 + smooth * frequency
        }
    });
}

#[test]
fn every_tiny_model_depends_on_distant_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let (original, mut changed) = (text(120), text(120));
    changed[..20].fill(u32::from(b'x'));
    for architecture in Architecture::ALL {
        let path = folder.path().join("tiny.gguf");
        tiny::write(architecture, &path);
        let distance = distance(&logits(&path, &original), &logits(&path, &changed));
        assert!(distance > 0.1, "{architecture:?}: {distance}");
    }
}
