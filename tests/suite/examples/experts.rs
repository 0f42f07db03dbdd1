//! The example that routes tokens to experts.

use rankfold_tests::on_both;

#[path = "../../../host/examples/experts.rs"]
#[expect(dead_code, reason = "the test takes the place of `main`")]
mod example;

on_both! {
    fn every_token_comes_back_from_its_expert_even_if_some_get_none(backend) {
        let mut ranks = backend.group(example::WORLD);
        let mixed = Vec::from_iter((0..example::WORLD).map(example::tokens_of));
        for tokens in [mixed, vec![vec![[9.0; 16]; 5], Vec::new(), vec![[0.5; 16]], Vec::new()]] {
            let (results, loads) = example::layer(&mut ranks, &tokens).unwrap();
            let expected = tokens.iter().flatten().map(|token| example::expert(example::route(token), *token));
            assert_eq!(results.concat(), Vec::from_iter(expected));
            assert!(loads.iter().any(|&load| load != loads[0]), "{loads:?}");
        }
    }
}
