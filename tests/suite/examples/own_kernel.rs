//! The example of a user's kernels.

use rankfold::{Algorithm, Error, Op, Ptx, Shape, bf16};
use rankfold_tests::data::normal;
use rankfold_tests::on_both;
use rankfold_tests::reference::assert_all_ranks;
use softmax_kernel::matvec::{Args, Operands, Product, ProductAllReduce, SHARED_BYTES};

#[path = "../../own-kernel/src/matvec.rs"]
mod matvec;
#[path = "../../own-kernel/src/softmax.rs"]
mod softmax;

static PTX: Ptx = Ptx::new(&[
    (80, include_str!("../../data/own_kernel/sm_80/example.ptx")),
    (90, include_str!("../../data/own_kernel/sm_90/example.ptx")),
]);

on_both! {
    fn the_softmax_matches_a_plain_loop(backend) {
        softmax::check(&backend.device(), PTX).unwrap();
    }

    fn the_product_with_its_all_reduce_matches_a_plain_loop(backend) {
        [1, 2, 3, 5].into_iter().for_each(|world| matvec::check(&mut backend.group(world), PTX).unwrap());
    }

    /// Rank 0 has the exact kernel. Rank 1 has the general one, and then the product and a plain call.
    fn the_fused_product_has_the_bits_of_the_unfused_and_can_meet_it(backend) {
        let (mut ranks, rng, mut results) = (backend.group(2), &mut fastrand::Rng::with_seed(1), Vec::new());
        let [own, peer] = &mut ranks[..] else { unreachable!() };
        let (matrix, vector) = (normal::<bf16>(rng, 24 * 100, 1.0), normal::<bf16>(rng, 100, 1.0));
        let mut layer = matvec::Layer::new(peer, PTX, &matrix, &vector).unwrap();
        let exact = own.queue().device().load::<ProductAllReduce<2, true>>(PTX).unwrap();
        let product = peer.queue().device().load::<Product>(PTX).unwrap();
        let reversed = Vec::from_iter(matrix.iter().rev().copied());
        let [first, second] = [(&*own, &reversed), (&*peer, &matrix)].map(|(comm, matrix)| [matrix, &vector].map(|values| comm.queue().upload(values).unwrap()));
        let mut output = own.queue().zeros::<bf16>(24).unwrap();
        for is_fused in [true, false] {
            let mut launch = exact.launch(own.queue(), Shape::new(1, 64).shared_bytes(SHARED_BYTES));
            let operands = Operands { matrix: launch.read(&first[0]).unwrap(), vector: launch.read(&first[1]).unwrap(), output: launch.write(&mut output).unwrap() };
            // SAFETY: the PTX is this kernel's, which runs the all-reduce over the whole output.
            unsafe { launch.enqueue_with_all_reduce(own, 24, |all_reduce| Args { all_reduce, operands }) }.unwrap();
            if is_fused {
                layer.forward(peer).unwrap();
            } else {
                let mut launch = product.launch(peer.queue(), Shape::new(2, 32).shared_bytes(SHARED_BYTES));
                let operands = Operands { matrix: launch.read(&second[0]).unwrap(), vector: launch.read(&second[1]).unwrap(), output: launch.write(&mut layer.output).unwrap() };
                // SAFETY: the PTX is this kernel's.
                unsafe { launch.enqueue(&operands) }.unwrap();
                peer.all_reduce_in_place(&mut layer.output, Op::Sum.using(Algorithm::OneShot)).unwrap();
            }
            results.extend([output.to_vec().unwrap(), layer.output.to_vec().unwrap()]);
        }
        assert_all_ranks(&results, &results[3], "fused and not");

        let alone = &mut backend.group(1)[0];
        let exact = alone.queue().device().load::<ProductAllReduce<2, true>>(PTX).unwrap();
        // SAFETY: it is refused.
        let outcome = unsafe { exact.launch(alone.queue(), Shape::new(1, 32)).enqueue_with_all_reduce(alone, 0, |_: rankfold_kernels::all_reduce::ExactAllReduce<rankfold_kernels::Bf16, 2>| unreachable!()) };
        assert!(matches!(outcome, Err(Error::Invalid { argument: "the group", .. })), "{outcome:?}");
    }
}
