use std::ptr::null_mut;

use half::f16;
use llama_cpp_sys_2 as sys;

use super::{Machine, between};
use crate::attention::{Attention, Half, Layout, Partial, Plan, Rows, SIZE_STEP, combine};

const SCALE: f32 = 0.125;
const LARGEST_VALUE: f32 = 6e4;

/// Heads lie next to each other, as in llama.cpp's cache.
struct Case {
    tokens: usize,
    cells: usize,
    heads: usize,
    group: usize,
    key_size: usize,
    value_size: usize,
    threads: usize,
    queries: Vec<f32>,
    keys: Vec<Half>,
    values: Vec<Half>,
    mask: Vec<u16>,
    sinks: Option<Vec<f32>>,
    /// The one token that sees a cell of NaNs, which must do no harm to the others.
    poisoned: Option<usize>,
}

impl Case {
    /// Decoding at depth or a batch, with tokens that see none, few or all of the cells.
    fn random(rng: &mut fastrand::Rng) -> Self {
        let (most_tokens, most_cells) = [(3, 1100), (12, 600), (40, 150)][rng.usize(..3)];
        let (tokens, cells) = (rng.usize(1..most_tokens), rng.usize(1..most_cells));
        let (heads, group) = (rng.usize(1..6), rng.usize(1..6));
        let [key_size, value_size] = [(); 2].map(|()| SIZE_STEP * rng.usize(1..6));
        let sharpness = [0.0, 1.0, 1.0, 30.0][rng.usize(..4)];
        let share = [0.0, 0.02, 0.5, 1.0, 1.0][rng.usize(..5)];
        let bias = |_| if rng.f32() < share { [0.0, -1.5][rng.usize(..2)] } else { f32::NEG_INFINITY };
        let mask = (0..tokens * cells).map(bias).map(|bias| f16::from_f32(bias).to_bits()).collect();
        let mut floats = |count, limit| (0..count).map(|_| between(rng, limit)).collect::<Vec<_>>();
        let halves =
            |floats: Vec<f32>| floats.into_iter().map(|it| f16::from_f32(it).to_le_bytes()).collect();
        let queries = floats(tokens * heads * group * key_size, sharpness);
        let keys = halves(floats(cells * heads * key_size, 4.0));
        let values = halves(floats(cells * heads * value_size, LARGEST_VALUE));
        let (sinks, has_sinks) = (floats(heads * group, 5.0), rng.bool());
        let sinks = has_sinks.then_some(sinks);
        let threads = rng.usize(1..8);
        let mut case = Self {
            tokens,
            cells,
            heads,
            group,
            key_size,
            value_size,
            threads,
            queries,
            keys,
            values,
            mask,
            sinks,
            poisoned: None,
        };
        if tokens > 1 {
            case.poison(rng.usize(..tokens), rng.usize(..cells));
        }
        case
    }

    fn poison(&mut self, token: usize, cell: usize) {
        for (other, mask) in self.mask.chunks_mut(self.cells).enumerate() {
            mask[cell] = if other == token { 0 } else { f16::NEG_INFINITY.to_bits() };
        }
        for (cache, size) in [(&mut self.keys, self.key_size), (&mut self.values, self.value_size)] {
            cache[cell * self.heads * size..][..self.heads * size].fill([0xff; 2]);
        }
        self.poisoned = Some(token);
    }

    fn query_heads(&self) -> usize {
        self.heads * self.group
    }

    /// A query is numbered by token, then by head.
    fn expected(&self, query: usize) -> Vec<f64> {
        let (token, head) = (query / self.query_heads(), query % self.query_heads());
        let row = |cache: &[Half], size: usize, cell: usize| -> Vec<f64> {
            let halves = &cache[(cell * self.heads + head / self.group) * size..][..size];
            halves.iter().map(|&half| f16::from_le_bytes(half).to_f64()).collect()
        };
        let bias = |cell: usize| f16::from_bits(self.mask[token * self.cells + cell]).to_f64();
        let score = |&cell: &usize| {
            let pairs =
                self.queries[query * self.key_size..].iter().zip(row(&self.keys, self.key_size, cell));
            pairs.map(|(&q, k)| f64::from(q * SCALE) * k).sum::<f64>() + bias(cell)
        };
        let seen: Vec<_> = (0..self.cells).filter(|&cell| bias(cell).is_finite()).collect();
        let sink = self.sinks.as_ref().map(|sinks| f64::from(sinks[head]));
        let scores: Vec<_> = seen.iter().map(score).chain(sink).collect();
        let highest = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
        let mut result = vec![0.0; self.value_size];
        for (&cell, score) in seen.iter().zip(scores) {
            let weight = (score - highest).exp() / total;
            result
                .iter_mut()
                .zip(row(&self.values, self.value_size, cell))
                .for_each(|(sum, value)| *sum += weight * value);
        }
        result
    }

    fn check(&self, name: &str, results: &[f32]) {
        assert_eq!(results.len(), self.tokens * self.query_heads() * self.value_size);
        for (query, result) in results.chunks(self.value_size).enumerate() {
            if Some(query / self.query_heads()) != self.poisoned {
                for (&found, expected) in result.iter().zip(self.expected(query)) {
                    let close = (f64::from(found) - expected).abs() < 1e-4 * f64::from(LARGEST_VALUE);
                    assert!(close, "{name}: {found}, not {expected}");
                }
            }
        }
    }

    fn run_on(&self, machine: Machine) -> Vec<f32> {
        fn rows<T>(data: &[T], size: usize, heads: usize) -> Rows<'_, T> {
            Rows { data, size, position_stride: heads * size, head_stride: size }
        }
        let &Self { tokens, cells, heads, group, .. } = self;
        let attention = Attention {
            queries: rows(&self.queries, self.key_size, self.query_heads()),
            keys: rows(&self.keys, self.key_size, heads),
            values: rows(&self.values, self.value_size, heads),
            mask: rows(&self.mask, cells, 1),
            scale: SCALE,
            group,
        };
        let plan = Plan::new(
            Layout { tokens, cells, heads, group, sizes: self.key_size + self.value_size },
            self.threads,
        );
        let mut partials = vec![Vec::new(); tokens * self.query_heads()];
        for item in 0..plan.items() {
            machine.run(attention.attend(plan.item(item), |token, head, it| {
                partials[token * self.query_heads() + head].push((it.sums.to_vec(), it.highest, it.weight));
            }));
        }
        let mut results = vec![f32::NAN; partials.len() * self.value_size];
        for (query, (parts, result)) in partials.iter().zip(results.chunks_mut(self.value_size)).enumerate() {
            assert_eq!(parts.len(), plan.parts());
            let parts = parts.iter().map(|&(ref sums, highest, weight)| Partial { sums, highest, weight });
            combine(parts, self.sinks.as_ref().map(|sinks| sinks[query % sinks.len()]), result);
        }
        results
    }

    /// Builds the graph that llama.cpp would, and computes it on ggml's threads.
    fn run_in_ggml(&self) -> Vec<f32> {
        // SAFETY: each tensor is filled with as many bytes as it has, and the context outlives every use.
        unsafe {
            let context = sys::ggml_init(sys::ggml_init_params {
                mem_size: 64 << 20,
                mem_buffer: null_mut(),
                no_alloc: false,
            });
            let tensor = |kind, shape: [usize; 3], bytes: &[u8]| {
                let tensor = sys::ggml_new_tensor(context, kind, 3, shape.map(|len| len as i64).as_ptr());
                assert_eq!(sys::ggml_nbytes(tensor), bytes.len());
                (*tensor).data.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
                tensor
            };
            let by_head =
                |kind, shape, bytes| sys::ggml_permute(context, tensor(kind, shape, bytes), 0, 2, 1, 3);
            let (single, half) = (sys::GGML_TYPE_F32, sys::GGML_TYPE_F16);
            let result = sys::ggml_flash_attn_ext(
                context,
                by_head(
                    single,
                    [self.key_size, self.query_heads(), self.tokens],
                    bytemuck::cast_slice(&self.queries),
                ),
                by_head(half, [self.key_size, self.heads, self.cells], self.keys.as_flattened()),
                by_head(half, [self.value_size, self.heads, self.cells], self.values.as_flattened()),
                tensor(half, [self.cells, self.tokens, 1], bytemuck::cast_slice(&self.mask)),
                SCALE,
                0.0,
                0.0,
            );
            if let Some(sinks) = &self.sinks {
                sys::ggml_flash_attn_ext_add_sinks(
                    result,
                    tensor(single, [sinks.len(), 1, 1], bytemuck::cast_slice(sinks)),
                );
            }
            let graph = sys::ggml_new_graph(context);
            sys::ggml_build_forward_expand(graph, result);
            assert_eq!(
                sys::ggml_graph_compute_with_ctx(context, graph, self.threads as i32),
                sys::GGML_STATUS_SUCCESS
            );
            let results =
                std::slice::from_raw_parts((*result).data.cast(), sys::ggml_nelements(result) as usize)
                    .to_vec();
            sys::ggml_free(context);
            results
        }
    }
}

#[test]
fn attention_matches_the_reference() {
    let mut rng = fastrand::Rng::with_seed(3);
    for machine in Machine::all() {
        for number in 0..120 {
            let case = Case::random(&mut rng);
            case.check(&format!("case {number} on {}", machine.name()), &case.run_on(machine));
        }
    }
}

/// ggml's own attention sums values in 16 bits, and would fail this.
#[test]
fn ggml_runs_our_attention_on_any_number_of_threads() {
    let Some(name) = crate::switch(true) else { return };
    let mut rng = fastrand::Rng::with_seed(4);
    for number in 0..120 {
        let case = Case::random(&mut rng);
        case.check(&format!("case {number} on {name}"), &case.run_in_ggml());
    }
}

#[test]
fn decoding_at_depth_keeps_every_thread_busy_however_few_the_heads() {
    for (heads, group, threads) in [(2, 8, 16), (5, 3, 2), (32, 1, 12)] {
        assert_eq!(
            Plan::new(Layout { tokens: 1, cells: 4096, heads, group, sizes: 128 }, threads).items(),
            threads
        );
    }
}
