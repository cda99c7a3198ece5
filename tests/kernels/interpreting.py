"""Making Triton's interpreter quicker, with the same results."""


def patch_once_for_each_launch(interpreter):
    """It patches all of its language again at each call of a helper, which takes nearly half of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        # What it patches depends on the function's module alone.
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
