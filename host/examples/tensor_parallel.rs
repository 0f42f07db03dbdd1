//! One block of a tensor-parallel model, as an inference engine runs it.
//!
//! Each rank is a process with a shard of an MLP on cuBLAS. One kernel sums the shards' outputs, adds
//! the residual and normalises. The step is captured in a CUDA graph, replayed on new inputs, and
//! compared with the unsharded block on the CPU.
//!
//! ```text
//! tensor_parallel [RANKS]      # starts its own ranks: 2 unless given
//! torchrun --no-python --standalone --nproc-per-node 2 tensor_parallel
//! mpirun -n 2 tensor_parallel
//! ```

use std::env;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::cublaslt::{Activation, CudaBlasLT, Matmul, MatmulConfig};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use rankfold::cudarc::{Comm, Id, ReduceOp, RmsNorm};
use rankfold::{Communicator, Job, bf16};

const TOKENS: usize = 16;
const HIDDEN: usize = 256;
const INNER: usize = 1536;
const EPSILON: f32 = 1e-5;
const REPLAYS: u64 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

/// Set for the ranks that this program starts itself.
const RANK_VARIABLE: &str = "TENSOR_PARALLEL_RANK";

/// The output's relative error: one rounding to `bf16`, after fewer than `HIDDEN + 8` in `f32`. All
/// before the norm is exact, because of the values in [`Model`].
const TOLERANCE: f64 = 1.0 / 256.0 + (HIDDEN + 8) as f64 / (1 << 24) as f64;

fn main() -> Result<()> {
    let builder = Communicator::builder().timeout(PATIENCE).join_timeout(PATIENCE);
    let world =
        env::args().nth(1).map_or(Ok(2), |text| text.parse()).context("RANKS is no number")?;
    let comm = if let Ok(rank) = env::var(RANK_VARIABLE) {
        let (rank, mut id) = (rank.parse()?, [0; 128]);
        io::stdin().read_exact(&mut id).context("the id did not arrive")?;
        Comm::join(&builder, open_stream(rank)?, rank, world, Id::uninit(bytemuck::cast(id)))?
    } else {
        match Job::from_env() {
            Ok(job) => Comm::join_job(&builder, open_stream(job.local_rank())?, &job)?,
            Err(reason) => {
                println!("starting {world} ranks ({reason})");
                return start_ranks(world);
            }
        }
    };
    serve(&comm)
}

fn start_ranks(world: usize) -> Result<()> {
    shard_len(world)?;
    let (id, mut ranks) = (Id::new()?, Vec::new());
    for rank in 0..world {
        let mut command = Command::new(env::current_exe()?);
        command.arg(world.to_string()).env(RANK_VARIABLE, rank.to_string());
        let mut child = command.stdin(Stdio::piped()).spawn()?;
        // The id is a secret, and other users can read a command line.
        child.stdin.take().context("no pipe")?.write_all(bytemuck::bytes_of(id.internal()))?;
        ranks.push(child);
    }
    let statuses = ranks.iter_mut().map(|rank| rank.wait()).collect::<io::Result<Vec<_>>>()?;
    for (rank, status) in statuses.iter().enumerate() {
        ensure!(status.success(), "rank {rank} failed ({status})");
    }
    Ok(())
}

fn open_stream(local_rank: usize) -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(local_rank % rankfold::Device::cuda_count()?)?;
    // SAFETY: all work is on one stream. A capture could not wait for the tracking's events.
    unsafe { context.disable_event_tracking() };
    Ok(context.new_stream()?)
}

fn serve(comm: &Comm) -> Result<()> {
    let (stream, rank, world) = (comm.stream(), comm.rank(), comm.world_size());
    let (model, len) = (Model::new(), shard_len(world)?);
    let mut shard = Shard::upload(&stream, &model, rank * len..(rank + 1) * len)?;

    // cuBLAS loads its kernels at their first use, which should not be inside a capture.
    shard.forward(comm)?;
    comm.synchronize()?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    shard.forward(comm)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.context("nothing was captured")?;

    for step in 0..REPLAYS {
        let mut rng = fastrand::Rng::with_seed(1 + step);
        let mut draw =
            |most: i8| (0..TOKENS * HIDDEN).map(|_| rng.i8(-most..=most).into()).collect();
        let (input, residual): (Vec<f64>, Vec<f64>) = (draw(1), draw(8));
        stream.memcpy_htod(&narrow(&input), &mut shard.input)?;
        stream.memcpy_htod(&narrow(&residual), &mut shard.residual)?;
        graph.launch()?;
        // The stream's own wait would not report a peer that stayed away.
        comm.synchronize()?;

        let (residual, output) = model.forward(&input, &residual);
        compare("residual", &stream.clone_dtoh(&shard.residual)?, &residual, 0.0)?;
        compare("output", &stream.clone_dtoh(&shard.output)?, &output, TOLERANCE)?;
    }
    println!("rank {rank} of {world}: {REPLAYS} replays match the unsharded block");
    Ok(())
}

/// One rank's part of the block, and its activations. Matrices are row-major.
struct Shard {
    blas: CudaBlas,
    blas_lt: CudaBlasLT,
    /// Its inner units.
    len: usize,
    up: CudaSlice<bf16>,
    down: CudaSlice<bf16>,
    gain: CudaSlice<bf16>,
    input: CudaSlice<bf16>,
    inner: CudaSlice<bf16>,
    output: CudaSlice<bf16>,
    residual: CudaSlice<bf16>,
}

impl Shard {
    fn upload(stream: &Arc<CudaStream>, model: &Model, units: Range<usize>) -> Result<Self> {
        let up = &model.up[units.start * HIDDEN..units.end * HIDDEN];
        let down: Vec<_> =
            model.down.chunks(INNER).flat_map(|row| &row[units.clone()]).copied().collect();
        Ok(Self {
            blas: CudaBlas::new(stream.clone())?,
            blas_lt: CudaBlasLT::new(stream.clone())?,
            len: units.len(),
            up: stream.clone_htod(&narrow(up))?,
            down: stream.clone_htod(&narrow(&down))?,
            gain: stream.clone_htod(&narrow(&model.gain))?,
            input: stream.alloc_zeros(TOKENS * HIDDEN)?,
            inner: stream.alloc_zeros(TOKENS * units.len())?,
            output: stream.alloc_zeros(TOKENS * HIDDEN)?,
            residual: stream.alloc_zeros(TOKENS * HIDDEN)?,
        })
    }

    /// cuBLAS is column-major, so it computes `x · Wᵀ` as the transpose of `W · xᵀ`.
    fn forward(&mut self, comm: &Comm) -> Result<()> {
        let up = MatmulConfig {
            transa: true,
            transb: false,
            transc: false,
            m: self.len as u64,
            n: TOKENS as u64,
            k: HIDDEN as u64,
            alpha: 1.0,
            beta: 0.0,
            lda: HIDDEN as i64,
            ldb: HIDDEN as i64,
            ldc: self.len as i64,
            stride_a: None,
            stride_b: None,
            stride_c: None,
            stride_bias: None,
            batch_size: None,
        };
        let down = GemmConfig {
            transa: CUBLAS_OP_T,
            transb: CUBLAS_OP_N,
            m: HIDDEN as i32,
            n: TOKENS as i32,
            k: self.len as i32,
            alpha: bf16::ONE,
            beta: bf16::ZERO,
            lda: self.len as i32,
            ldb: self.len as i32,
            ldc: HIDDEN as i32,
        };
        // SAFETY: `upload` gave the buffers these shapes.
        unsafe {
            let relu = Some(&Activation::Relu);
            self.blas_lt.matmul(up, &self.up, &self.input, &mut self.inner, None, relu)?;
            self.blas.gemm(down, &self.down, &self.inner, &mut self.output)?;
        }
        let norm = RmsNorm::new(&self.gain, EPSILON);
        comm.all_reduce_rms_norm_in_place(
            &mut self.output,
            &mut self.residual,
            &norm,
            &ReduceOp::Sum,
        )?;
        Ok(())
    }
}

/// The whole block, which is the same on every rank.
///
/// A row of `up` has up to 4 weights of ±1, and one of `down` up to 32. With inputs up to 1 and
/// residuals up to 8, every partial sum is an integer up to 136. `bf16` holds those exactly, so the
/// result does not depend on how cuBLAS or the ranks split a sum.
struct Model {
    up: Vec<f64>,
    down: Vec<f64>,
    gain: Vec<f64>,
}

impl Model {
    fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut sparse = |rows: usize, columns: usize, each: usize| {
            let mut weights = vec![0.0; rows * columns];
            for row in weights.chunks_mut(columns) {
                (0..each)
                    .for_each(|_| row[rng.usize(..columns)] = if rng.bool() { 1.0 } else { -1.0 });
            }
            weights
        };
        let (up, down) = (sparse(INNER, HIDDEN, 4), sparse(HIDDEN, INNER, 32));
        Self { up, down, gain: (0..HIDDEN).map(|_| f64::from(rng.u8(32..96)) / 64.0).collect() }
    }

    /// The new residual and the output.
    fn forward(&self, input: &[f64], residual: &[f64]) -> (Vec<f64>, Vec<f64>) {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let (mut sums, mut output) = (residual.to_vec(), Vec::new());
        for (token, sum) in input.chunks(HIDDEN).zip(sums.chunks_mut(HIDDEN)) {
            let inner: Vec<_> =
                self.up.chunks(HIDDEN).map(|row| dot(row, token).max(0.0)).collect();
            sum.iter_mut()
                .zip(self.down.chunks(INNER))
                .for_each(|(sum, row)| *sum += dot(row, &inner));
            let rms = (dot(sum, sum) / HIDDEN as f64 + f64::from(EPSILON)).sqrt();
            output.extend(sum.iter().zip(&self.gain).map(|(sum, gain)| sum / rms * gain));
        }
        (sums, output)
    }
}

/// Tensor cores want a multiple of 8.
fn shard_len(world: usize) -> Result<usize> {
    ensure!((INNER / 8).is_multiple_of(world), "the number of ranks must divide {}", INNER / 8);
    Ok(INNER / world)
}

fn narrow(values: &[f64]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f64).collect()
}

fn compare(name: &str, actual: &[bf16], expected: &[f64], tolerance: f64) -> Result<()> {
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_close = (actual.to_f64() - expected).abs() <= tolerance * expected.abs();
        ensure!(is_close, "{name}[{at}] is {actual}, but the unsharded block gives {expected}");
    }
    Ok(())
}
