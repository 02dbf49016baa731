name: jsd
