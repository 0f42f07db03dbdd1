//! Launches the matrix-vector product with its all-reduce on every rank, and checks it against a plain loop.

use rankfold::{Buffer, Communicator, Function, Ptx, Result, Shape, bf16};
use softmax_kernel::matvec::{Args, Operands, ProductAllReduce, SHARED_BYTES};

/// One rank's operands and its kernel.
pub struct Layer {
    function: Function<Args>,
    matrix: Buffer<bf16>,
    vector: Buffer<bf16>,
    /// The sum of all ranks' products.
    pub output: Buffer<bf16>,
}

impl Layer {
    /// No collective may be pending.
    pub fn new(comm: &Communicator, ptx: Ptx, matrix: &[bf16], vector: &[bf16]) -> Result<Self> {
        let queue = comm.queue();
        Ok(Self {
            function: queue.device().load::<ProductAllReduce>(ptx)?,
            matrix: queue.upload(matrix)?,
            vector: queue.upload(vector)?,
            output: queue.zeros(matrix.len() / vector.len())?,
        })
    }

    /// Enqueues one launch, and returns.
    pub fn forward(&mut self, comm: &mut Communicator) -> Result<()> {
        const BLOCK: u32 = 96;
        // A block waits for its peers, so all must be resident at once.
        let (len, most) = (self.output.len(), self.function.max_grid(comm, BLOCK, SHARED_BYTES)?);
        // Four threads for each row.
        let shape = Shape::new(most.min((4 * len as u32).div_ceil(BLOCK)), BLOCK);
        let mut launch = self.function.launch(comm.queue(), shape.shared_bytes(SHARED_BYTES));
        let operands = Operands {
            matrix: launch.read(&self.matrix)?,
            vector: launch.read(&self.vector)?,
            output: launch.write(&mut self.output)?,
        };
        // SAFETY: the PTX is this kernel's, which runs the all-reduce over the whole output.
        unsafe {
            launch.enqueue_with_all_reduce(comm, len, |all_reduce| Args { all_reduce, operands })
        }
    }
}

/// Panics if a rank's result is wrong. The values are small integers, so every sum is exact.
pub fn check(ranks: &mut [Communicator], ptx: Ptx) -> Result<()> {
    for (rows, columns) in [(1, 1), (19, 43), (64, 296)] {
        let values = |rank: usize, len| {
            Vec::from_iter((0..len).map(|i: usize| ((i * i + i / 7 + rank) % 3) as f32 - 1.0))
        };
        let narrow = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(bf16::from_f32));
        let layer = |comm: &Communicator| {
            Layer::new(
                comm,
                ptx,
                &narrow(values(comm.rank(), rows * columns)),
                &narrow(values(comm.rank() + 1, columns)),
            )
        };
        let mut layers = ranks.iter().map(layer).collect::<Result<Vec<_>>>()?;
        layers.iter_mut().zip(&mut *ranks).try_for_each(|(layer, comm)| layer.forward(comm))?;

        let mut expected = vec![0.0; rows];
        for rank in 0..ranks.len() {
            let (matrix, vector) = (values(rank, rows * columns), values(rank + 1, columns));
            for (sum, row) in expected.iter_mut().zip(matrix.chunks(columns)) {
                *sum += row.iter().zip(&vector).map(|(a, b)| a * b).sum::<f32>();
            }
        }
        for layer in &layers {
            assert_eq!(
                layer.output.to_vec()?,
                narrow(expected.clone()),
                "{rows} rows of {columns}"
            );
        }
    }
    Ok(())
}
