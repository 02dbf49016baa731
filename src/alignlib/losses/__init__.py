"""The mathematics of training: tensors in, tensors out, with a base class for each family of losses.

Shapes are written as [targets], with one entry for each trained token, row after row; [rows]; and [pairs].
"""
