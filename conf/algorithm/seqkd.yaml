name: seqkd
