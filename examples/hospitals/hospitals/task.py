"""What the server and the hospitals share: the columns, and a logistic regression."""

from typing import Any

from torch import nn

# A tuple gives a number's bounds, and a list gives categories. They come from what is clinically
# possible and from the study's design, and never from the data. Loose bounds will do.
COLUMNS: dict[str, tuple[float, float] | list[Any]] = {
    "age": (18, 110),  # years
    "num_co": (0, 10),  # other diseases
    "scoma": (0, 100),  # coma score
    "hday": (1, 365),  # days in hospital before the study
    "adls": (0, 7),  # daily activities that need help
    "meanbp": (0, 250),  # mean arterial pressure, mmHg
    "hrt": (0, 300),  # heartbeats a minute
    "pafi": (0, 1000),  # PaO2 / FiO2, mmHg
    "bili": (0, 80),  # bilirubin, mg/dL
    "crea": (0, 30),  # creatinine, mg/dL
    "ca": ["no", "yes", "metastatic"],  # cancer
    "dzgroup": [  # the disease for which the patient entered the study
        *("ARF/MOSF w/Sepsis", "MOSF w/Malig", "CHF", "COPD"),
        *("Cirrhosis", "Coma", "Colon Cancer", "Lung Cancer"),
    ],
}


def make_model(features: int) -> nn.Module:
    model = nn.Linear(features, 1)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    return model
