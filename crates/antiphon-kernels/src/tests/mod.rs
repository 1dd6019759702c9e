//! Each kernel against a plain f64 reference, on every instruction set that this CPU has and on an
//! emulated one of 16 lanes.

mod attention;
mod emulated;
mod product;

use emulated::Emulated;

use crate::formats::Format;
use crate::isa::{Detected, Isa, Task};

#[derive(Clone, Copy)]
struct Machine(Option<Detected>);

impl Machine {
    fn all() -> impl Iterator<Item = Self> {
        Detected::all().map(Some).chain([None]).map(Self)
    }

    fn name(self) -> &'static str {
        self.0.map_or("emulated", Detected::name)
    }

    fn lanes(self) -> usize {
        self.0.map_or(Emulated::LANES, Detected::lanes)
    }

    fn limits_pairs(self, format: Format) -> bool {
        matches!(self.0, Some(Detected::Avx2(_))) && format.bits() == 8
    }

    fn run(self, task: impl Task) {
        match self.0 {
            Some(isa) => isa.run(task),
            None => Emulated.run(task),
        }
    }
}

fn between(rng: &mut fastrand::Rng, limit: f32) -> f32 {
    (rng.f32() * 2.0 - 1.0) * limit
}
