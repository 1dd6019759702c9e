//! Copies weights from safetensors into a GGUF file, a few rows at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata as Header;

use super::config::Config;
use super::{Conversion, unsupported};
use crate::error::{Doing, Error};
use crate::llama::gguf::{self, Float, Tensor};
use crate::source::{Progress, Report};

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// How many rows are in memory at once, unless a head sets the number.
const ROWS_AT_ONCE: usize = 128;

/// A tensor that the architecture calls for.
struct Wanted {
    source: String,
    target: String,
    /// Outermost first, as in safetensors.
    shape: Vec<u32>,
    /// Whether rotary embedding is applied to its output.
    rotated: bool,
}

fn wanted(config: &Config) -> Vec<Wanted> {
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let (queries, keys) =
        (config.num_attention_heads * config.head_size(), config.key_value_heads() * config.head_size());
    let mut all = Vec::new();
    let mut add = |source: &str, target: &str, shape: &[u32], biased: bool| {
        let rotated = target.ends_with("attn_q") || target.ends_with("attn_k");
        for (part, shape) in [("weight", shape)].into_iter().chain(biased.then_some(("bias", &shape[..1]))) {
            let (source, target) = (format!("{source}.{part}"), format!("{target}.{part}"));
            all.push(Wanted { source, target, shape: shape.into(), rotated });
        }
    };
    add("model.embed_tokens", "token_embd", &[config.vocab_size, width], false);
    add("model.norm", "output_norm", &[width], false);
    if !config.tie_word_embeddings {
        add("lm_head", "output", &[config.vocab_size, width], false);
    }
    for layer in 0..config.num_hidden_layers {
        for (source, target, shape, biased) in [
            ("input_layernorm", "attn_norm", &[width][..], false),
            ("self_attn.q_proj", "attn_q", &[queries, width], config.attention_bias),
            ("self_attn.k_proj", "attn_k", &[keys, width], config.attention_bias),
            ("self_attn.v_proj", "attn_v", &[keys, width], config.attention_bias),
            ("self_attn.o_proj", "attn_output", &[width, queries], config.attention_bias),
            ("post_attention_layernorm", "ffn_norm", &[width], false),
            ("mlp.gate_proj", "ffn_gate", &[inner, width], config.mlp_bias),
            ("mlp.up_proj", "ffn_up", &[inner, width], config.mlp_bias),
            ("mlp.down_proj", "ffn_down", &[width, inner], config.mlp_bias),
        ] {
            add(&format!("model.layers.{layer}.{source}"), &format!("blk.{layer}.{target}"), shape, biased);
        }
    }
    all
}

pub(super) fn parameters(config: &Config) -> u64 {
    wanted(config).iter().map(|tensor| tensor.shape.iter().copied().map(u64::from).product::<u64>()).sum()
}

/// Writes the model to `path` with its matrices in the precision that they came in.
pub(super) fn write(conversion: &Conversion, path: &Path, report: &Report) -> Result<(), Error> {
    let config = &conversion.config;
    let pairs = pair_up(conversion)?;
    let mut tensors: Vec<_> = pairs.iter().map(|(wanted, stored)| wanted.tensor(stored.float)).collect();
    let divisors = config.rope_divisors().unwrap_or_default();
    if !divisors.is_empty() {
        let columns = config.head_size() / 2;
        tensors.push(Tensor { name: "rope_freqs.weight".into(), float: Float::F32, rows: 1, columns });
    }

    let (mut done, total) = (0, pairs.iter().map(|(_, stored)| stored.bytes).sum());
    gguf::write(path, &conversion.metadata, &tensors, |index, out| {
        let Some((wanted, stored)) = pairs.get(index) else {
            return divisors.iter().try_for_each(|divisor| out.write_all(&divisor.to_le_bytes()));
        };
        stored.copy(wanted.rotated.then_some(config.head_size() as usize), out)?;
        done += stored.bytes;
        report(Progress::Converting { done, total });
        Ok(())
    })
    .doing(|| format!("cannot convert the weights into {}", path.display()))
}

/// Finds each wanted tensor, and makes sure that none is left over.
fn pair_up(conversion: &Conversion) -> Result<Vec<(Wanted, Stored)>, Error> {
    let mut stored = BTreeMap::new();
    for shard in &conversion.shards {
        stored.extend(Stored::list(&conversion.folder.join(shard))?);
    }
    let pair = |wanted: Wanted| match stored.remove(&wanted.source) {
        None => Err(Error::new(format!("the weights lack {}", wanted.source))),
        Some(found) if found.shape.iter().copied().eq(wanted.shape.iter().map(|&size| size as usize)) => {
            Ok((wanted, found))
        }
        Some(Stored { shape, .. }) => Err(Error::new(format!(
            "{} has the shape {shape:?}, but config.json calls for {:?}",
            wanted.source, wanted.shape
        ))),
    };
    let pairs = wanted(&conversion.config).into_iter().map(pair).collect::<Result<_, _>>()?;
    // Some checkpoints also store a copy of the tied embedding, and tables that follow from the config.
    match stored.into_keys().find(|name| name != "lm_head.weight" && !name.ends_with(".rotary_emb.inv_freq"))
    {
        Some(extra) => Err(unsupported(format_args!("the tensor {extra:?}"))),
        None => Ok(pairs),
    }
}

impl Wanted {
    /// llama.cpp computes with vectors only in f32.
    fn tensor(&self, stored_as: Float) -> Tensor {
        let (float, rows, columns) = match self.shape[..] {
            [rows, columns] => (stored_as, rows, columns),
            _ => (Float::F32, 1, self.shape[0]),
        };
        Tensor { name: self.target.clone(), float, rows, columns }
    }
}

/// Where a tensor lies in a safetensors file.
struct Stored {
    file: PathBuf,
    start: u64,
    bytes: u64,
    float: Float,
    shape: Vec<usize>,
}

impl Stored {
    fn list(path: &Path) -> Result<Vec<(String, Self)>, Error> {
        let (data_start, header) = read_header(path).doing(|| format!("cannot read {}", path.display()))?;
        let entries = header.tensors().into_iter().map(|(name, info)| {
            let float = match info.dtype {
                Dtype::F32 => Float::F32,
                Dtype::F16 => Float::F16,
                Dtype::BF16 => Float::Bf16,
                other => return Err(unsupported(format_args!("weights stored as {other}"))),
            };
            let (from, to) = info.data_offsets;
            let (start, bytes) = (data_start + from as u64, (to - from) as u64);
            Ok((name, Self { file: path.into(), start, bytes, float, shape: info.shape.clone() }))
        });
        entries.collect()
    }

    /// Writes the data out. With a `head_size`, the rows of each head are interleaved: transformers
    /// rotates a head's first half against its second, and llama.cpp rotates neighbours.
    fn copy(&self, head_size: Option<usize>, out: &mut dyn Write) -> io::Result<()> {
        let mut file = File::open(&self.file)?;
        file.seek(SeekFrom::Start(self.start))?;
        let (row_bytes, group) = (self.bytes as usize / self.shape[0], head_size.unwrap_or(ROWS_AT_ONCE));
        let mut buffer = Vec::new();
        for first in (0..self.shape[0]).step_by(group) {
            let rows = group.min(self.shape[0] - first);
            buffer.resize(rows * row_bytes, 0);
            file.read_exact(&mut buffer)?;
            for row in 0..rows {
                let row = if head_size.is_some() { row / 2 + row % 2 * rows / 2 } else { row };
                let row = &buffer[row * row_bytes..][..row_bytes];
                match (self.shape.len(), self.float) {
                    (1, Float::F16) => {
                        out.write_all(&f16::from_le_bytes([row[0], row[1]]).to_f32().to_le_bytes())
                    }
                    (1, Float::Bf16) => {
                        out.write_all(&bf16::from_le_bytes([row[0], row[1]]).to_f32().to_le_bytes())
                    }
                    _ => out.write_all(row),
                }?;
            }
        }
        Ok(())
    }
}

/// Where a file's data starts, and what it holds. The `safetensors` crate would want it all in memory.
fn read_header(path: &Path) -> io::Result<(u64, Header)> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(io::Error::other(
            "it is not a safetensors file (a Git LFS pointer needs `git lfs pull`)",
        ));
    }
    let header: Header = serde_json::from_reader(io::BufReader::new((&file).take(length)))?;
    let (expected, found) = ((8 + length).saturating_add(header.data_len() as u64), file.metadata()?.len());
    if found != expected {
        return Err(io::Error::other(format!("it has {found} bytes, but its header calls for {expected}")));
    }
    Ok((8 + length, header))
}
