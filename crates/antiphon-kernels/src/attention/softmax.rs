//! A softmax that takes its scores a few at a time. It works in powers of two.

use std::f32::consts::LOG2_E;

use crate::isa::Isa;

/// The running softmax of one query in each lane.
#[derive(Clone, Copy)]
pub(super) struct Softmax<I: Isa> {
    highest: I::Float,
    weight: I::Float,
}

impl<I: Isa> Softmax<I> {
    #[inline(always)]
    pub fn new(isa: I) -> Self {
        // Finite, so that a query that has seen nothing yet subtracts no infinity from another.
        Self { highest: isa.float(f32::MIN), weight: isa.float(0.0) }
    }

    /// Turns scores into weights, and returns the factor by which all earlier weights fade.
    #[inline(always)]
    pub fn weigh(&mut self, isa: I, scores: &mut [I::Float]) -> I::Float {
        let mut highest = self.highest;
        for &score in &*scores {
            highest = isa.max(highest, score);
        }
        let fade = isa.exp2(isa.sub(self.highest, highest));
        let mut weight = isa.mul(self.weight, fade);
        for score in scores {
            *score = isa.exp2(isa.sub(*score, highest));
            weight = isa.add(weight, *score);
        }
        *self = Self { highest, weight };
        fade
    }

    #[inline(always)]
    pub fn partial<'a>(&self, lane: usize, sums: &'a [f32]) -> Partial<'a> {
        Partial { sums, highest: I::lanes(&self.highest)[lane], weight: I::lanes(&self.weight)[lane] }
    }
}

/// What some of the cells add to one query's result.
#[derive(Clone, Copy)]
pub(crate) struct Partial<'a> {
    /// Their values, each times its weight.
    pub sums: &'a [f32],
    /// The score that has a weight of one.
    pub highest: f32,
    /// The sum of their weights.
    pub weight: f32,
}

/// Makes a query's result from its parts. A `sink` is a score that takes part in the softmax and has no value.
#[inline(always)]
pub(crate) fn combine<'a>(
    parts: impl Iterator<Item = Partial<'a>> + Clone,
    sink: Option<f32>,
    result: &mut [f32],
) {
    let parts = parts.chain(sink.map(|score| Partial { sums: &[], highest: score * LOG2_E, weight: 1.0 }));
    let highest = parts.clone().map(|part| part.highest).fold(f32::MIN, f32::max);
    let fade = |part: &Partial| (part.highest - highest).exp2();
    let weight: f32 = parts.clone().map(|part| part.weight * fade(&part)).sum();
    result.fill(0.0);
    for part in parts.filter(|_| weight != 0.0) {
        let share = fade(&part) / weight;
        result.iter_mut().zip(part.sums).for_each(|(result, sum)| *result += sum * share);
    }
}
