name: bradley-terry
