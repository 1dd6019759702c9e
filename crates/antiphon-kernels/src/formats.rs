//! ggml's weight formats, rearranged so that each lane of a vector works on its own row.
//!
//! A panel is as many rows as a vector has lanes. Its blocks are ggml's, interleaved: first each
//! 16-bit float of the block for all rows, then each 32-bit word. Nothing is unpacked, so the
//! weights take no more room than in the file.

use std::ops::Range;

use crate::isa::Isa;

/// Weights are decoded, and inputs quantised, this many at a time.
pub(crate) const GROUP: usize = 32;

const NIBBLES: u32 = 0x0f0f_0f0f;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are ggml's names")]
pub(crate) enum Format {
    Q4_0,
    Q8_0,
    Q4_K,
    Q6_K,
}

/// 32 weights of each row of a panel. A weight is `scale * code + offset`.
pub(crate) struct Group<I: Isa> {
    /// Four codes to a lane.
    pub codes: [I::Int; GROUP / 4],
    /// For the first 16 weights and the last. In most formats they are the same.
    pub scales: [I::Float; 2],
    pub offsets: [I::Float; 2],
}

impl Format {
    /// Weights in a block.
    #[inline(always)]
    pub const fn values(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q8_0 => 32,
            Self::Q4_K | Self::Q6_K => 256,
        }
    }

    /// Bytes in a block.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q6_K => 210,
        }
    }

    /// Where ggml's block has its 16-bit floats.
    #[inline(always)]
    pub const fn halves(self) -> Range<usize> {
        match self {
            Self::Q4_0 | Self::Q8_0 => 0..2,
            Self::Q4_K => 0..4,
            Self::Q6_K => 208..210,
        }
    }

    #[inline(always)]
    pub const fn bits(self) -> u32 {
        match self {
            Self::Q4_0 | Self::Q4_K => 4,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// Whether each half of a group has its own scale.
    #[inline(always)]
    pub const fn has_two_scales(self) -> bool {
        matches!(self, Self::Q6_K)
    }

    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.values() * self.bytes()
    }

    /// Rearranges ggml's rows into panels. Rows that the last panel lacks are zero.
    pub fn pack(self, rows: &[u8], columns: usize, lanes: usize, panels: &mut [u8]) {
        let (row_bytes, halves) = (self.row_bytes(columns), self.halves());
        let words = if halves.start == 0 { halves.end..self.bytes() } else { 0..halves.start };
        for (rows, panel) in rows.chunks(lanes * row_bytes).zip(panels.chunks_exact_mut(lanes * row_bytes)) {
            if rows.len() < panel.len() {
                panel.fill(0);
            }
            for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                for (block, packed) in
                    row.chunks_exact(self.bytes()).zip(panel.chunks_exact_mut(lanes * self.bytes()))
                {
                    let (packed_halves, packed_words) = packed.split_at_mut(lanes * halves.len());
                    interleave::<2>(&block[halves.clone()], packed_halves, lane, lanes);
                    interleave::<4>(&block[words.clone()], packed_words, lane, lanes);
                }
            }
        }
    }

    /// Decodes group number `index` of a packed block.
    #[inline(always)]
    pub fn group<I: Isa>(self, isa: I, block: &[u8], index: usize) -> Group<I> {
        let block = Block { isa, bytes: block, words_start: I::LANES * self.halves().len() };
        match self {
            Self::Q4_0 => block.q4_0(),
            Self::Q8_0 => block.q8_0(),
            Self::Q4_K => block.q4_k(index),
            Self::Q6_K => block.q6_k(index),
        }
    }
}

fn interleave<const SIZE: usize>(from: &[u8], to: &mut [u8], lane: usize, lanes: usize) {
    let to = to.as_chunks_mut::<SIZE>().0;
    for (index, item) in from.as_chunks::<SIZE>().0.iter().enumerate() {
        to[index * lanes + lane] = *item;
    }
}

#[derive(Clone, Copy)]
struct Block<'a, I> {
    isa: I,
    bytes: &'a [u8],
    words_start: usize,
}

impl<I: Isa> Block<'_, I> {
    #[inline(always)]
    fn half(self, index: usize) -> I::Float {
        self.isa.load_halves(&self.bytes[2 * I::LANES * index..])
    }

    #[inline(always)]
    fn word(self, index: usize) -> I::Int {
        self.isa.load_words(&self.bytes[self.words_start + 4 * I::LANES * index..])
    }

    /// A group whose codes stand for zero at `middle`, with the codes still to be filled in.
    #[inline(always)]
    fn centred(self, scales: [I::Float; 2], middle: f32) -> Group<I> {
        let (isa, shift) = (self.isa, self.isa.float(-middle));
        Group {
            codes: [isa.int(0); 8],
            scales,
            offsets: [isa.mul(scales[0], shift), isa.mul(scales[1], shift)],
        }
    }

    /// Low nibbles are the first 16 weights.
    #[inline(always)]
    fn q4_0(self) -> Group<I> {
        let mut group = self.centred([self.half(0); 2], 8.0);
        for (step, code) in group.codes.iter_mut().enumerate() {
            *code = self.isa.field(self.word(step % 4), 4 * (step / 4) as u32, NIBBLES);
        }
        group
    }

    #[inline(always)]
    fn q8_0(self) -> Group<I> {
        let mut group = self.centred([self.half(0); 2], 128.0);
        for (step, code) in group.codes.iter_mut().enumerate() {
            *code = self.isa.xor(self.word(step), self.isa.int(0x8080_8080));
        }
        group
    }

    /// Three words hold a 6-bit scale and minimum for each group. Two groups share each byte after them.
    #[inline(always)]
    fn q4_k(self, index: usize) -> Group<I> {
        let (isa, byte) = (self.isa, 8 * (index % 4) as u32);
        let mut factors = [isa.float(0.0); 2];
        for (which, factor) in factors.iter_mut().enumerate() {
            let six_bits = if index < 4 {
                isa.field(self.word(which), byte, 0x3f)
            } else {
                let low = isa.field(self.word(2), byte + 4 * which as u32, 0x0f);
                isa.xor(low, isa.field(self.word(which), byte + 2, 0x30))
            };
            *factor = isa.mul(self.half(which), isa.to_float(six_bits));
        }
        let offset = isa.mul(factors[1], isa.float(-1.0));
        let mut group = Group { codes: [isa.int(0); 8], scales: [factors[0]; 2], offsets: [offset; 2] };
        for (step, code) in group.codes.iter_mut().enumerate() {
            *code = isa.field(self.word(3 + index / 2 * 8 + step), 4 * (index % 2) as u32, NIBBLES);
        }
        group
    }

    /// 32 words of low nibbles, 16 of high pairs of bits, then a signed byte to scale each 16 weights.
    #[inline(always)]
    fn q6_k(self, index: usize) -> Group<I> {
        let (isa, side, quarter) = (self.isa, index / 4, index % 4);
        let unsigned = isa.xor(self.word(48 + index / 2), isa.int(0x8080_8080));
        let mut scales = [self.half(0); 2];
        for (half, scale) in scales.iter_mut().enumerate() {
            let byte = isa.field(unsigned, 8 * (index % 2 * 2 + half) as u32, 0xff);
            *scale = isa.mul(*scale, isa.sub(isa.to_float(byte), isa.float(128.0)));
        }
        let mut group = self.centred(scales, 32.0);
        for (step, code) in group.codes.iter_mut().enumerate() {
            let low =
                isa.field(self.word(16 * side + quarter % 2 * 8 + step), 4 * (quarter / 2) as u32, NIBBLES);
            let high = isa.field(self.word(32 + 8 * side + step), 2 * quarter as u32, 0x0303_0303);
            *code = isa.xor(low, isa.shift_left(high, 4));
        }
        group
    }
}
