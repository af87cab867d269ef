"""The SHA-256 of every released script, and of the baselines that a release makes from its patches."""

RELEASED = {
    "75dc2f6b184d0642a1d2e52a245e8f73ebd876143627c834016b34c1c392e65b",  # ppo_nnx of 5955ded
    "cfb17d55fe6addaf82f027da4b3170f12c736b74eeb8ef53998cf1aee26c0753",  # ppo_trxl_nnx of 5955ded
    "5afd5cc715c7241d665f27665b77b5d7d65f0dded015ca50f4dfeed79ad5219a",  # impala_nnx of 5955ded
    "3b9448d56dcec7ba36c18df2fd56182e43c44bff9dfea1699a324e2532b414cc",  # es_nnx of 5955ded
    "12fa98de25756f9097d8eb7303c02d70d94832a4bbca614fd678d0c14935f116",  # ppo_nnx of 4ffde19
    "d35a99bb95b9e0d75b1f8373e890686cf3a04a0075a9c0d9db9d68a7b91021ab",  # ppo_trxl_nnx of 4ffde19
    "9f77d5970b40142a35f6edc395a04b14c522d748bfcb7339251456ce4ffd2786",  # impala_nnx of 4ffde19
    "9bc3f736f225c67ad6483b7d66cf3425d73f8139c15d1cf75629d38c325d7f66",  # es_nnx of 4ffde19
    "89cda51017669128bcd694530d5e211a49e8b333d672bacfcf4c8a6e60c10ee8",  # ppo_nnx of 7c55ad5
    "6b2ec1f2a72e2cf906154fb17b48f34905ac39af9294be6a9837afdfe4899820",  # ppo_trxl_nnx of 7c55ad5
    "0117fc275cabf65911bbe1f50c98fa20cf0eae73caffe140f51e04e70b6396a8",  # impala_nnx of 7c55ad5
    "b42813ffc76028fe908346a6147479fba873cd3474e83b2200d248db7e0f99fa",  # es_nnx of 7c55ad5
    "861be2c0bad66501ba5b28ce29f133a3c8d0bcf06398a0983a9f2b62ff152fa0",  # ppo_gru_nnx of 7c55ad5
    "62f9e3e5a2f56cfa8c95a057da27ca012c71d3d5f12bb34da661cf84158147af",  # ppo_rnd_nnx of 7c55ad5
    "da5c41072729d00f5e848bfc39a2e59ef833ced5723a7bd09e6161c7461649c4",  # pqn_nnx of 7c55ad5
}
