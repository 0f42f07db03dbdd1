//! The benchmark's data, and what each operation must make of it.

use rankfold::bf16;

pub(super) const HIDDENS: [usize; 2] = [4096, 8192];
pub(super) const MAX_LEN: usize = 2048 * 8192;
/// Odd calls read their input this far on, so data left over from the call before fails the check.
pub(super) const SHIFT: usize = 8192;
pub(super) const EPSILON: f32 = 1e-5;

/// The rows of a table that were asked for.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub tokens: &'a [usize],
    /// Empty for all.
    pub algos: &'a [String],
}

impl Selection<'_> {
    pub fn has(self, algo: &str) -> bool {
        self.algos.is_empty() || self.algos.iter().any(|wanted| wanted == algo)
    }
}

/// Uniform in [-1, 1).
pub(super) struct Inputs {
    pub ranks: Vec<Vec<bf16>>,
    pub residual: Vec<bf16>,
    pub weight: Vec<bf16>,
}

/// What the last call of a graph must give.
pub(super) struct Expected {
    pub sum: Vec<bf16>,
    pub residual: Vec<bf16>,
}

impl Inputs {
    pub fn random(world: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut values = |len| (0..len).map(|_| bf16::from_f32(2.0 * rng.f32() - 1.0)).collect();
        let ranks = (0..world).map(|_| values(MAX_LEN + SHIFT)).collect();
        Self { ranks, residual: values(MAX_LEN + SHIFT), weight: values(HIDDENS[1]) }
    }

    /// A rank's values, over and over.
    pub fn repeated(&self, rank: usize, len: usize) -> Vec<bf16> {
        let values = &self.ranks[rank];
        let mut repeated = values.repeat(len / values.len());
        repeated.extend_from_slice(&values[..len % values.len()]);
        repeated
    }

    pub fn expected(&self, world: usize) -> Expected {
        let sum = |i: usize| self.ranks[..world].iter().map(|rank| rank[SHIFT + i].to_f32()).sum();
        let sum: Vec<_> = (0..MAX_LEN).map(|i| bf16::from_f32(sum(i))).collect();
        let residual = sum.iter().zip(&self.residual[SHIFT..]).map(|(a, b)| a + b).collect();
        Expected { sum, residual }
    }

    /// What the last call gives if each two values are one `i32`.
    pub fn sum_of_pairs(&self, world: usize, len: usize) -> Vec<bf16> {
        let word = |rank: &[bf16], i: usize| {
            bytemuck::cast::<_, i32>([rank[SHIFT + i], rank[SHIFT + i + 1]])
        };
        let sum =
            |i| self.ranks[..world].iter().map(|rank| word(rank, i)).fold(0, i32::wrapping_add);
        (0..len).step_by(2).map(sum).flat_map(bytemuck::cast::<_, [bf16; 2]>).collect()
    }

    /// What the last call gives by ring.
    pub fn ring(&self, world: usize, len: usize) -> Vec<bf16> {
        let share = |first: usize| {
            (first * len / world..(first + 1) * len / world).map(move |i| {
                let values = (first..first + world).map(|rank| self.ranks[rank % world][SHIFT + i]);
                values.reduce(|sum, value| sum + value).unwrap_or_default()
            })
        };
        (0..world).flat_map(share).collect()
    }

    /// The same by tree.
    pub fn tree(&self, world: usize, len: usize) -> Vec<bf16> {
        let groups = || self.ranks[..world].chunks((world as f64).sqrt().ceil() as usize);
        let sum = |i: usize| {
            let group =
                |ranks: &[Vec<bf16>]| ranks.iter().map(|rank| rank[SHIFT + i].to_f32()).sum();
            bf16::from_f32(groups().map(|ranks| bf16::from_f32(group(ranks)).to_f32()).sum())
        };
        (0..len).map(sum).collect()
    }

    /// The values of `output` that are further from the exact norm of `residual` than the
    /// operation's error bound allows.
    pub fn count_badly_normed(&self, output: &[bf16], residual: &[bf16], hidden: usize) -> usize {
        let row = |(output, residual): (&[bf16], &[bf16])| {
            let squares: f64 = residual.iter().map(|h| h.to_f64().powi(2)).sum();
            let scale = (squares / hidden as f64 + f64::from(EPSILON)).sqrt().recip();
            let is_near = |i: &usize| {
                let exact = residual[*i].to_f64() * scale * self.weight[*i].to_f64();
                (output[*i].to_f64() - exact).abs() <= (1.0 / 256.0 + 1.0 / 65536.0) * exact.abs()
            };
            hidden - (0..hidden).filter(is_near).count()
        };
        output.chunks(hidden).zip(residual.chunks(hidden)).map(row).sum()
    }
}

/// For a library that rounds after every hop, or adds in another order.
pub(super) fn count_far(actual: &[bf16], expected: &[bf16]) -> usize {
    let is_near = |(a, e): &(&bf16, &bf16)| {
        (a.to_f32() - e.to_f32()).abs() <= (1.0 + e.to_f32().abs()) / 16.0
    };
    actual.len().min(expected.len()) - actual.iter().zip(expected).filter(is_near).count()
}

pub(super) fn count_different(actual: &[bf16], expected: &[bf16]) -> usize {
    actual.iter().zip(expected).filter(|(a, b)| a.to_bits() != b.to_bits()).count()
}
