"""Reducers over reducers, as in a variance, an entropy, a log-softmax or the argmax of centred logits."""


def normalised(writer, z, over, depth):
    """A value with the axes of `z`, under `depth` levels of reducers. `over()` gives each level's domain."""
    for _ in range(depth):
        z, domain = writer.named("z", z), over()
        z = writer.pick(
            f"{z} - mean({domain}: {z})",
            f"{z} - mean({domain}: {z})",
            f"{z} - logsumexp({domain}: {z})",
            f"{z} - logsumexp({domain}: {z})",
            f"{z} - max({domain}: {z})",
            f"{z} * rsqrt(mean({domain}: {z} ** 2) + 0.01)",
            f"{z} / (1 + max({domain}: abs({z})))",
            f"exp({z} - max({domain}: {z}))",
            f"maximum({z}, mean({domain}: {z}))",
            f"{z} - attend({domain}: {z}, {z})",
        )
    return writer.named("z", z)


def statistic(writer, z, domain, has_one_index):
    """A reducer over `z`, and the type of its result."""
    text = writer.pick(
        f"mean({domain}: {z} ** 2)",
        f"-sum({domain}: exp(minimum({z}, 4)) * {z})",
        f"sum({domain}: abs({z}))",
        f"max({domain}: {z})",
        f"min({domain}: {z})",
        f"logsumexp({domain}: {z})",
        f"attend({domain}: {z}, {z} ** 2)",
        f"sum({domain}: {z} > 0.1)",
        f"prod({domain}: 1 + tanh({z}) / 64)",
        f"{writer.pick('any', 'all')}({domain}: {z} > {writer.pick(-1, 1)})",
        *[f"argmax({domain}: {z})", f"argmin({domain}: abs({z}))"] * has_one_index,
    )
    return text, "i32" if text.startswith("arg") else "f32"
