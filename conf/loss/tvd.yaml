name: tvd
