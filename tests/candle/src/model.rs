//! A small decoder with random weights, of which a rank holds some layers and a shard of each.

use std::ops::Range;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};

pub const LAYERS: usize = 4;
pub const HIDDEN: usize = 64;
const HEAD: usize = 16;
const INNER: usize = 176;
const VOCABULARY: usize = 96;

pub struct Stage {
    embedding: Tensor,
    layers: Vec<Layer>,
    head: Tensor,
}

/// `output` and `down` are split by rows, and the others by columns.
struct Layer {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Stage {
    pub fn new(device: &Device, layers: Range<usize>, shard: usize, shards: usize) -> Result<Self> {
        let split = |seed: usize, shape: [usize; 2], dimension: usize| -> Result<_> {
            let len = shape[dimension] / shards;
            Ok(weights(device, seed, shape)?.narrow(dimension, shard * len, len)?.contiguous()?)
        };
        let layer = |number: usize| {
            let seed = 10 * (number + 1);
            Ok(Layer {
                query: split(seed, [HIDDEN, HIDDEN], 1)?,
                key: split(seed + 1, [HIDDEN, HIDDEN], 1)?,
                value: split(seed + 2, [HIDDEN, HIDDEN], 1)?,
                output: split(seed + 3, [HIDDEN, HIDDEN], 0)?,
                gate: split(seed + 4, [HIDDEN, INNER], 1)?,
                up: split(seed + 5, [HIDDEN, INNER], 1)?,
                down: split(seed + 6, [INNER, HIDDEN], 0)?,
            })
        };
        Ok(Self {
            embedding: (weights(device, 0, [VOCABULARY, HIDDEN])? * 10.0)?,
            layers: layers.map(layer).collect::<Result<_>>()?,
            head: split(1, [HIDDEN, VOCABULARY], 1)?,
        })
    }

    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(self.embedding.index_select(&Tensor::new(tokens, self.embedding.device())?, 0)?)
    }

    /// `sum` adds up all shards' partial results.
    pub fn forward(
        &self,
        mut x: Tensor,
        mut sum: impl FnMut(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        for layer in &self.layers {
            x = (&x + sum(layer.attend(&normalised(&x)?)?)?)?;
            let normal = normalised(&x)?;
            let inner = (normal.matmul(&layer.gate)?.silu()? * normal.matmul(&layer.up)?)?;
            x = (&x + sum(inner.matmul(&layer.down)?)?)?;
        }
        Ok(x)
    }

    /// This shard's, for the last token.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        Ok(normalised(&x.narrow(0, x.dim(0)? - 1, 1)?)?.matmul(&self.head)?.squeeze(0)?)
    }
}

impl Layer {
    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let tokens = x.dim(0)?;
        let heads =
            |weights| x.matmul(weights)?.reshape((tokens, (), HEAD))?.transpose(0, 1)?.contiguous();
        let scores = (heads(&self.query)?.matmul(&heads(&self.key)?.t()?)? / (HEAD as f64).sqrt())?;
        let causal =
            scores.exp()?.broadcast_mul(&Tensor::tril2(tokens, DType::F32, x.device())?)?;
        let mixed =
            causal.broadcast_div(&causal.sum_keepdim(D::Minus1)?)?.matmul(&heads(&self.value)?)?;
        Ok(mixed.transpose(0, 1)?.flatten_from(1)?.matmul(&self.output)?)
    }
}

fn normalised(x: &Tensor) -> Result<Tensor> {
    Ok(x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)?)
}

/// They keep the variance of what they are multiplied with.
fn weights(device: &Device, seed: usize, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let (mut rng, bound) = (fastrand::Rng::with_seed(seed as u64), (3.0 / rows as f32).sqrt());
    let values = (0..rows * columns).map(|_| bound * (2.0 * rng.f32() - 1.0));
    Ok(Tensor::from_vec(values.collect(), (rows, columns), device)?)
}
