"""A made-up login episode with every kind of action, and its screenshots."""

from PIL import Image

from minirlhf.gui import Action, Episode, Step

FIELD, BUTTON = (0.2, 0.2, 0.8, 0.3), (0.4, 0.7, 0.6, 0.8)
ACTIONS = [
    Action("click", point=(0.5, 0.25), box=FIELD, mark=1),
    Action("type", text="ann's", mark=1),
    Action("scroll", point=(0.5, 0.5), direction="down", amount=3),
    Action("hotkey", key="a", modifiers=("ctrl",)),
    Action("drag", point=(0.1, 0.9), end=(0.6, 0.9), mark=2),
    Action("double_click", point=(0.5, 0.75), box=BUTTON, mark=3),
    Action("done"),
]


def login(folder, number=0, actions=ACTIONS, name="login", goal="Log in"):
    """Each screenshot has its own colour."""
    steps = []
    for index, action in enumerate(actions):
        path = folder / f"screen-{number}-{index}.png"
        Image.new("RGB", (84, 56), (number * 20 % 256, index * 30 % 256, 200)).save(path)
        steps.append(Step(path, action))
    return Episode(name, goal, steps)
