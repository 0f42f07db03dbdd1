//! Loads the softmax kernel, launches it, and checks it against a plain loop.

use rankfold::{Device, Ptx, Queue, Result, Shape};
use softmax_kernel::softmax::{Args, SHARED_BYTES, Softmax};

/// Panics if the kernel is wrong for some length of row or size of block.
pub fn check(device: &Device, ptx: Ptx) -> Result<()> {
    const ROWS: u32 = 3;
    let function = device.load::<Softmax>(ptx)?;
    let queue = Queue::new(device)?;
    for (row_len, block) in [(1, 32), (33, 1), (100, 45), (1000, 256), (1000, 1024)] {
        // Large enough to overflow unless the kernel subtracts the row's maximum.
        let logit = |i| 100.0 + (i * 37 % 101) as f32 / 8.0;
        let logits: Vec<f32> = (0..ROWS as usize * row_len).map(logit).collect();
        let mut values = queue.upload(&logits)?;

        let mut launch =
            function.launch(&queue, Shape::new(ROWS, block).shared_bytes(SHARED_BYTES));
        let args = Args { values: launch.write(&mut values)?, row_len: row_len as u64 };
        // SAFETY: the PTX is this kernel's, and the launch has its shared memory.
        unsafe { launch.enqueue(&args)? };

        // Half an epsilon for each addition, and a few for the exponentials and the division.
        let tolerance = (row_len / 2 + 8) as f64 * f64::from(f32::EPSILON);
        for (got, want) in values.to_vec()?.into_iter().zip(reference(&logits, row_len)) {
            let error = (f64::from(got) - want).abs();
            assert!(error <= tolerance * want, "{got} for {want}, in a row of {row_len}");
        }
    }
    Ok(())
}

fn reference(logits: &[f32], row_len: usize) -> impl Iterator<Item = f64> {
    logits.chunks(row_len).flat_map(|row| {
        let powers = row.iter().map(|&logit| f64::from(logit).exp());
        let sum: f64 = powers.clone().sum();
        powers.map(move |power| power / sum)
    })
}
